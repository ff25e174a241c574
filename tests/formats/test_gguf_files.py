"""GGUF as a format, held against llama.cpp's own Python reader and writer."""

import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import DATA
from damage import damaged, survives
from file_helpers import checkpoint, read_all, refusal, same
from gguf_models import TYPE, build, keys_of, model_keys, noise, tensors_of, types_of, write
from safetensors import safe_open
from safetensors.numpy import save_file

import qtool
from qtool.formats.gguf import cursor
from qtool.formats.gguf.tensor_types import DTYPES

KIND = gguf.GGUFValueType
KEYS = {
    "u8": (200, KIND.UINT8),
    "i8": (-100, KIND.INT8),
    "u16": (60000, KIND.UINT16),
    "i16": (-30000, KIND.INT16),
    "u32": 4_000_000_000,
    "i32": (-2, KIND.INT32),
    "f32": 0.5,
    "yes": (True, KIND.BOOL),
    "text": "naïve\n\x1b[2J",
    "u64": (2**63 + 1, KIND.UINT64),
    "i64": (-(2**62), KIND.INT64),
    "f64": (0.1, KIND.FLOAT64),
    "long": "x" * 70_000,
    "tokens": [f"t{i}" * (i % 7) for i in range(999)] + ["", "é" * 300],
    "scores": [float(i) for i in range(100)],
    "nested": [[i, i + 1] for i in range(20)],
}
PLAIN = {
    "f32": noise("a", 3, 5),
    "f16": noise("b", 1, 2, 7).astype("f2"),
    "f64": np.float64([0.1]),
    **{f"i{8 * size}": np.arange(-1, 2, dtype=f"i{size}") for size in (1, 2, 4, 8)},
}
IQ2 = (np.arange(132, dtype=np.uint8).reshape(2, 66), TYPE.IQ2_XXS)
Q8 = (gguf.quants.quantize(noise("q", 2, 64), TYPE.Q8_0), TYPE.Q8_0)
COPY = "cast in.gguf --dtype f32 --tensor f32 -o out.gguf"


@pytest.fixture(autouse=True)
def in_folder(folder):
    pass


def test_types_have_ggmls_numbers_and_sizes():
    sizes = {n: (row.name, row.group, row.nbytes(row.group)) for n, row in DTYPES.items()}
    for kind, size in gguf.GGML_QUANT_SIZES.items():
        name, *ours = sizes[kind.value]
        assert (
            name.removeprefix("ggml_").upper().replace("FLOAT", "F").replace("INT", "I")
            == kind.name
        )
        # The package counts Q8_1's two scales as float32, and ggml itself as float16.
        assert tuple(ours) == size or kind.name == "Q8_1"


@pytest.mark.parametrize("alignment", [None, 32, 4096])
@pytest.mark.parametrize("window", [8, 61, cursor.WINDOW])
def test_a_copy_has_the_same_bytes(report, monkeypatch, alignment, window):
    monkeypatch.setattr(cursor, "WINDOW", window)
    keys = KEYS | ({"general.alignment": alignment} if alignment else {})
    write("in.gguf", {"first": IQ2, **PLAIN, "between": IQ2, "q": Q8}, keys, "flux")
    assert report(COPY)["warnings"] == []
    assert Path("out.gguf").read_bytes() == Path("in.gguf").read_bytes()


def test_names_that_are_not_utf8_are_kept(run):
    write("in.gguf", {"f32": PLAIN["f32"], "NAME": PLAIN["f16"]}, {"KEY": "TEXT"})
    data = Path("in.gguf").read_bytes()
    for word in (b"NAME", b"KEY", b"TEXT"):
        data = data.replace(word, b"\xff" * len(word))
    Path("in.gguf").write_bytes(data)
    run(COPY)
    run("inspect in.gguf")
    assert Path("out.gguf").read_bytes() == data


def test_pipes(qtool_command):
    write("in.gguf", PLAIN, KEYS)
    data = Path("in.gguf").read_bytes()
    copy = ("cast", "-", "--dtype", "f32", "--tensor", "f32", "-o", "/dev/stdout")
    assert qtool_command(*copy, input=data).stdout == data


def test_inspect_shows_keys_and_types(run, report):
    write("in.gguf", {**PLAIN, "low": IQ2, "q": Q8}, KEYS)
    found = report("inspect in.gguf")
    keys = found["keys"]
    for name in list(KEYS)[:12]:
        value = KEYS[name]
        assert keys[name]["value"] == (value[0] if isinstance(value, tuple) else value)
    assert keys["tokens"] == {"type": "string", "length": 1001, "value": KEYS["tokens"][:16]}
    assert keys["nested"]["value"][15] == [15, 16]
    described = [(t["dtype"], t["shape"]) for t in found["tensors"]]
    assert described[-2:] == [("iq2_xxs", [2, 256]), ("q8_0", [2, 64])]
    lines = [" ".join(line.split()) for line in run("inspect in.gguf").stdout.splitlines()]
    assert "general.architecture string 'llama'" in lines
    assert r"text string 'naïve\n\x1b[2J'" in lines
    assert any(line.startswith("scores float32[100] 0, 1, 2,") for line in lines)
    assert max(map(len, lines)) < 80


def test_compare_takes_any_type(report):
    write("a.gguf", {"low": IQ2, "w": noise("q", 2, 64), "gate": noise("g", 1, 4)})
    write("b.gguf", {"low": IQ2, "w": Q8, "gate": noise("g", 4)})
    write("c.gguf", {"low": (IQ2[0] ^ 1, IQ2[1]), "w": Q8, "gate": noise("g", 4)})
    found = {t["name"]: t for t in report("compare a.gguf b.gguf --min-sqnr 40")["tensors"]}
    assert 40 < found["w"]["sqnr_db"] < 50 and found["low"]["equal"]
    assert report("compare b.gguf c.gguf", status=1)["first_differing"] == "low"


@pytest.mark.parametrize("other", ["x.safetensors", "x.npz", "x.h5", "x/"])
def test_to_and_from_other_containers(report, other):
    write("in.gguf", {**PLAIN, "low": IQ2, "q": Q8}, {"general.name": "toy"})
    [lost] = report("cast in.gguf --dtype f32 --tensor f32 -o", other)["warnings"]
    assert lost.endswith("the keys ('general.architecture', 'general.name')")
    [bare] = report("cast", other, "--dtype f32 --tensor f32 -o back.gguf")["warnings"]
    assert bare.startswith("llama.cpp will not run this file")
    before, after = tensors_of("in.gguf"), tensors_of("back.gguf")
    assert set(after) == set(before)
    for name, tensor in after.items():
        assert tensor.tensor_type == before[name].tensor_type
        same(tensor.data, before[name].data)


def test_bare_tensors(run, report):
    np.save("w.npy", noise("q", 2, 64))
    [warning] = report("quantize w.npy --dtype q8_0 -o w.gguf")["warnings"]
    assert "convert_hf_to_gguf.py" in warning
    same(tensors_of("w.gguf")["data"].data, Q8[0])
    assert keys_of("w.gguf") == {"general.quantization_version": 2, "general.file_type": 7}
    run("dequantize w.gguf -o back.gguf")
    run("quantize back.gguf --dtype q8_0 -o again.gguf")
    assert Path("again.gguf").read_bytes() == Path("w.gguf").read_bytes()
    save_file({"n" * 64: noise("a", 2), "deep": noise("a", 1, 1, 1, 1, 2)}, "in.safetensors")
    limits = report("cast in.safetensors --dtype f16 -o out.gguf")["warnings"][1]
    assert "ggml will not open" in limits and "'deep'" in limits and "'nnn" in limits


def test_from_python():
    tensors = {"q": qtool.quantize(noise("q", 2, 64), dtype="q8_0"), "one": np.float32(2)}
    with pytest.warns(RuntimeWarning, match="will not run"):
        qtool.save("x.gguf", tensors | {"none": np.zeros((0, 3), "f4")})
    loaded = qtool.load_all("x.gguf")
    same(loaded["q"].data, Q8[0])
    assert (loaded["one"].shape, loaded["none"].shape) == ((), (0, 3))


@pytest.mark.parametrize(
    "command, words",
    [
        ("quantize in.gguf", "--scheme Q4_K_M"),
        ("quantize in.gguf --dtype int8 --axis 0", "no place for the scales"),
        ("quantize in.gguf --dtype mxfp4", "--fake"),
        ("cast in.gguf --dtype e5m2", "Cast it to one of float32"),
        ("cast in.gguf --dtype f32 -o x.npz --metadata a=b", "is for GGUF and safetensors"),
        ("cast in.gguf --dtype f32 --metadata a", "KEY=VALUE"),
        ("cast in.gguf --dtype f32 --metadata new=1.0", "may be text or not"),
        ("cast in.gguf --dtype f32 --metadata u8=256", "'256' is no uint8"),
        ("cast in.gguf --dtype f32 --metadata yes=maybe", "is no bool"),
        ("cast in.gguf --dtype f32 --metadata f32=1e99", "is no float32"),
        ("cast in.gguf --dtype f32 --metadata tokens=a", "is an array"),
        ("cast in.gguf --dtype f32 --metadata split.count=int:2", "--split-size"),
        ("cast in.gguf --dtype f32 --metadata general.alignment=int:48", "power of two"),
        ("cast in.gguf --dtype f32 --force -o in.gguf --tensor nothing", "matches none"),
        ("cast in.gguf:a.weight --dtype f16 --force -o in.gguf", "would destroy"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(run, command, words):
    write("in.gguf", {"a.weight": noise("a", 2, 32), "b.weight": noise("b", 2, 32)}, KEYS)
    assert words in refusal(run, command)


def test_metadata_of_gguf(run):
    write("in.gguf", PLAIN, {"u8": KEYS["u8"], "name": "old", "yes": KEYS["yes"]})
    pairs = "u8=7 name=12 yes=False a=x=y:z b=int:3 c=float:0.25 d=str:int:1 e=int64:-1 f= g=é"
    run(COPY, *(f"--metadata {pair}" for pair in [*pairs.split(), "general.alignment=int:128"]))
    fields = gguf.GGUFReader("out.gguf").fields
    names = [pair.partition("=")[0] for pair in pairs.split()]
    found = [(fields[name].types[0].name, fields[name].contents()) for name in names]
    assert found == [
        *[("UINT8", 7), ("STRING", "12"), ("BOOL", False), ("STRING", "x=y:z"), ("UINT32", 3)],
        *[("FLOAT32", 0.25), ("STRING", "int:1"), ("INT64", -1), ("STRING", ""), ("STRING", "é")],
    ]
    for name, tensor in tensors_of("out.gguf").items():
        assert tensor.data_offset % 128 == 0
        same(tensor.data, PLAIN[name])


@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize("output", ["x.safetensors", "x/"])
def test_metadata_of_safetensors(report, output):
    checkpoint("model")
    qtool.convert("cast", "model", "flat.safetensors", dtype="f16", metadata={"a": "int:1"})
    for source, kept in (("model", {}), ("flat.safetensors", {"a": "int:1"})):
        report("cast", source, "--dtype f32 --metadata b=2 --force -o", output)
        for path in Path(output).glob("*.safetensors") if output == "x/" else [output]:
            assert safe_open(path, "np").metadata() == {"format": "pt", **kept, "b": "2"}
    assert report("inspect", output)["keys"]["b"] == {
        "type": "string",
        "length": None,
        "value": "2",
    }


def test_cast_and_dequantize_keep_a_model_runnable(run, report):
    build("in.gguf", 1, ["attn_q", "ffn_gate_inp"], stored=TYPE.F32)
    matrices = {"blk.0.attn_q.weight", "token_embd.weight", "output.weight"}

    def check(command, kind, file_type):
        assert report(command, "-o out.gguf")["warnings"] == []
        types = types_of("out.gguf")
        assert types == {name: kind if name in matrices else "F32" for name in types}
        assert keys_of("out.gguf")["general.file_type"] == file_type

    check("cast in.gguf --dtype bf16", "BF16", 32)
    check("cast in.gguf --dtype f16 --tensor '*'", "F16", 1)
    run("quantize in.gguf --scheme Q4_K_M -o q.gguf")
    check("dequantize q.gguf", "F32", 0)
    for name in matrices:
        stored = tensors_of("q.gguf")[name]
        values = gguf.quants.dequantize(stored.data, stored.tensor_type)
        same(tensors_of("out.gguf")[name].data, values)
    check("dequantize q.gguf --dtype f16", "F16", 1)
    [warning] = report("cast in.gguf --dtype f16 --tensor '*gate_inp*'")["warnings"]
    assert "only as they were" in warning and "'blk.0.ffn_gate_inp.weight'" in warning


def test_a_small_change_keeps_the_name_of_the_mix(run):
    build("in.gguf", 4, ["attn_q"])
    run("quantize in.gguf --scheme Q3_K_L -o q.gguf")
    run("dequantize q.gguf --tensor output.weight -o out.gguf")
    assert keys_of("out.gguf")["general.file_type"] == 13


@pytest.fixture
def parts():
    """A model in three files, of which the first has only keys, and the same model in one."""
    tensors = {f"blk.{i}.attn_v.weight": noise(str(i), 2, 32) for i in range(4)}
    write("whole.gguf", tensors, model_keys("llama", 4))
    write("m.gguf", tensors, model_keys("llama", 4), split_max_tensors=2, small_first_shard=True)
    return [f"m-0000{i}-of-00003.gguf" for i in (1, 2, 3)]


def test_a_split_model_is_read_as_one(run, parts):
    run("quantize whole.gguf --scheme Q8_0")
    for part in parts:
        run("quantize", part, "--scheme Q8_0")
        assert Path("m-Q8_0.gguf").read_bytes() == Path("whole-Q8_0.gguf").read_bytes()
    run("cast", parts[0], "--dtype f32 -o joined.gguf")
    assert Path("joined.gguf").read_bytes() == Path("whole.gguf").read_bytes()


def test_no_part_of_a_split_model_is_replaced(run, parts):
    os.symlink(parts[2], "link.safetensors")
    for target in parts:
        assert "split input" in refusal(run, "cast", parts[0], "--dtype f16 --force -o", target)
    assert "destroy" in refusal(run, "cast", parts[0], "--dtype f16 --force -o link.safetensors")
    refusal(run, "cast", parts[0], "--dtype f16 --report", parts[1])


def test_a_split_model_with_a_wrong_part(run, parts):
    os.link(parts[0], "renamed.gguf")
    assert "ends in -00001-of-00003.gguf" in refusal(run, "inspect renamed.gguf")
    data = Path(parts[2]).read_bytes()
    for content, words in [
        (data[:-40], "00003-of-00003.gguf is truncated"),
        (Path(parts[1]).read_bytes(), "is not part 3"),
        (data.replace(b"blk.3", b"blk.0"), "two tensors are named"),
        (b"version https://git-lfs", "git lfs pull"),
    ]:
        Path(parts[2]).write_bytes(content)
        assert words in refusal(run, "inspect", parts[0])
    os.remove(parts[2])
    assert "00003-of-00003.gguf' is missing" in refusal(run, "inspect", parts[0])


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def record(*dims, kind=0, offset=0):
    return b"\1\0\0\0\0\0\0\0w" + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


NAME = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    "data, words",
    [
        (b"GGUF\3\0\0\0", "truncated"),
        (b"not one at all, but \0\1 named so", "no GGUF file"),
        (header(version=1), "convert the model again"),
        (header(version=4), "upgrade qtool"),
        (header(version=3 << 24), "big-endian"),
        (header(tensors=2**40), "the limit is 1,000,000"),
        (header(keys=2**20), "the limit is 65,536"),
        (header(keys=1) + struct.pack("<Q", 2**60), "bytes in a name"),
        (header(keys=1) + NAME + struct.pack("<I", 13), "unknown type 13"),
        (header(keys=2) + (NAME + bytes(5)) * 2, "occurs twice"),
        (header(keys=1) + NAME + struct.pack("<IQ", 8, 2**62) + bytes(2**16), "bytes of header"),
        (header(keys=1) + NAME + struct.pack("<IIQ", 9, 8, 2**62) + bytes(800), "truncated"),
        (header(keys=1) + NAME + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 200, "levels"),
        (header(1) + record(2**40, 2**40), "2^56 values"),
        (header(1) + record(2**30), "truncated"),
        (header(1) + record(4, kind=133), "unknown ggml type 133"),
        (header(1) + record(32, 8, kind=12) + bytes(200), "multiples of 256"),
        (header(1) + record(4, offset=32) + bytes(99), "should start at 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_gets_one_clear_error(run, data, words):
    Path("in.gguf").write_bytes(data)
    assert words in refusal(run, "cast in.gguf --dtype f16")


def test_the_end_of_a_file(run, report):
    write("in.gguf", {"f32": PLAIN["f32"]})
    data = Path("in.gguf").read_bytes()
    Path("in.gguf").write_bytes(data[:-4])  # without the last padding
    assert report(COPY)["warnings"] == [] and Path("out.gguf").read_bytes() == data
    Path("in.gguf").write_bytes(data[:-5])
    assert "truncated" in refusal(run, COPY)
    Path("in.gguf").write_bytes(data + b"more")
    assert "4 bytes after the last tensor" in report(COPY)["warnings"][0]


def test_damaged_headers():
    keys = {"general.alignment": 8, "tokens": list("abcdefghijklmnopqrs"), "nested": [[1], [2]]}
    write("in.gguf", {"w": noise("w", 2, 2), "q": (Q8[0][:1, :34], TYPE.Q8_0)}, keys)
    data = Path("in.gguf").read_bytes()
    with np.errstate(all="ignore"):
        survives("in.gguf", lambda rng: Path("in.gguf").write_bytes(damaged(data, rng)))


def test_a_stored_file_keeps_opening():
    found = read_all(DATA / "format-1" / "q.gguf")
    assert found["w"][0] == "q4_0"
    same(found["w"][2], np.float32([np.arange(32) % 16 - 8]) * np.float32([[0.5], [-2]]))
