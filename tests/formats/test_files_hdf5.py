"""HDF5 trees are mirrored, with their attributes, links and compression."""

import json
import os
from contextlib import closing
from pathlib import Path

import h5py
import hdf5plugin
import ml_dtypes
import numpy as np
import pytest
from file_helpers import SCALE, codes, floats, refused, same

from qtool import formats
from qtool.errors import InputError
from qtool.formats.base import ReadOptions
from qtool.formats.hdf5 import objects

OUT = "in.quantized.h5"


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"dtype": ">f4"},
        {"chunks": (7, 50), "maxshape": (None, 300)},
        {"chunks": (500, 1), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (64, 64), "compression": "lzf", "dtype": ">f4"},
        {"chunks": (64, 64), **hdf5plugin.Zstd()},
        {"chunks": (64, 64), **hdf5plugin.Blosc()},
    ],
    ids=["contiguous", "big-endian", "growable", "gzip", "lzf", "zstd", "blosc"],
)
def test_storage_is_kept(qtool_command, storage):
    x = floats(500, 300)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("g/w", data=x, **storage)
    qtool_command("quantize", "in.h5", *SCALE)
    with h5py.File("in.h5") as before, h5py.File(OUT) as after:
        old, new = before["g/w"], after["g/w"]
        same(new[...], codes(x))
        assert (new.attrs["scale"], new.attrs["offset"]) == (0.5, 100)
        assert (new.chunks, new.maxshape, new.filter_ids) == (
            old.chunks,
            old.maxshape,
            old.filter_ids,
        )


def test_a_lossy_filter_is_not_applied_to_the_result(qtool_command):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=floats(50, 30), scaleoffset=2)
    qtool_command("quantize", "in.h5", *SCALE)
    with h5py.File("in.h5") as before, h5py.File(OUT) as after:
        same(after["w"][...], codes(before["w"][...]))
        assert (after["w"].scaleoffset, after["w"].compression) == (None, "gzip")


def test_a_user_block_and_a_pipe(qtool_command):
    x = floats(5, 3)
    with h5py.File("in.h5", "w", userblock_size=1024) as file:
        file["w"] = x
        file.create_dataset("unwritten", (4,), "f4", fillvalue=3)
    with open("in.h5", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    qtool_command("quantize", "-", *SCALE, "-o", OUT, input=Path("in.h5").read_bytes())
    assert Path(OUT).read_bytes()[:1024] == Path("in.h5").read_bytes()[:1024]
    with h5py.File(OUT) as file:
        same(file["w"][...], codes(x))
        same(file["unwritten"][...], np.full(4, 106, np.uint8))


def test_datasets_of_every_kind(qtool_command):
    kept = {
        "text": np.array(["größe", "b"], h5py.string_dtype()),
        "fixed": np.array([b"ab", b"c"]),
        "compound": np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]),
        "complex": np.array([1j]),
        "flags": np.array([True, False]),
        "colours": np.array([0, 1], h5py.enum_dtype({"red": 0, "green": 1})),
        "count": np.int64(7),
    }
    with h5py.File("in.h5", "w", track_order=True) as file:
        file.update(kept, scalar=np.float32(2), empty=floats(0, 3), null=h5py.Empty("f4"))
        file["type"] = np.dtype("f4")
        file.create_group("nothing/here")
        file.create_dataset("packed", (0, 3), "f4", compression="gzip")
        file[b"caf\xe9"] = np.float32([1])
    qtool_command("quantize", "in.h5", *SCALE)
    with h5py.File("in.h5") as before, h5py.File(OUT) as after:
        assert list(after) == list(before)
        for name in kept:
            same(after[name][()], before[name][()])
            assert after[name].dtype.metadata == before[name].dtype.metadata
        same(after["scalar"][...], np.array(104, np.uint8))
        same(after["empty"][...], codes(floats(0, 3)))
        same(after[b"caf\xe9"][...], np.uint8([102]))
        assert after["null"].shape is None and after["type"].dtype == "f4"
        assert "nothing/here" in after and after["packed"].shape == (0, 3)


def test_attributes_of_every_kind(qtool_command):
    ragged = np.array([np.int32([1]), np.int32([2, 3])], h5py.vlen_dtype("i4"))
    values = {
        "text": "größe",
        "bytes": np.bytes_(b"abc"),
        "names": ["a", "bc"],
        "number": np.array(3, ">i2"),
        "flag": True,
        "large": np.arange(20_000),
        "none": h5py.Empty("f4"),
        "zero": np.zeros((0, 2)),
        "compound": np.array([(1, "x")], [("a", "i4"), ("b", h5py.string_dtype())]),
        "opaque": np.void(b"\0\1\2"),
        "ragged": ragged,
    }
    places = ("/", "g", "g/w", "text")
    with h5py.File("in.h5", "w", libver="latest") as file:
        file.update({"g/w": floats(4), "text": "words"})
        for place in places:
            file[place].attrs.update(values)
    qtool_command("quantize", "in.h5", *SCALE)
    with h5py.File("in.h5") as before, h5py.File(OUT) as after:
        for old, new in ((before[place].attrs, after[place].attrs) for place in places):
            for name in values:
                assert repr(new[name]) == repr(old[name])
                assert new.get_id(name).get_type() == old.get_id(name).get_type()
            same(new["large"], values["large"])


def test_the_order_of_creation_is_kept(run):
    with h5py.File("in.h5", "w", track_order=True) as file:
        group = file.create_group("g", track_order=True)
        for name in "zya":
            group.create_dataset(name, data=floats(2), track_order=True)
            for holder in (file, group, group["z"]):
                holder.attrs[name] = 1
    run("cast in.h5 --dtype f16 -o out.h5")
    with h5py.File("out.h5") as file:
        for names in (file["g"], file.attrs, file["g"].attrs, file["g/z"].attrs):
            assert list(names) == list("zya")


def test_references_and_dimension_scales(qtool_command):
    with h5py.File("in.h5", "w") as file:
        file.update({"w": floats(3, 2), "time": np.arange(3)})
        file["time"].make_scale("time")
        file["w"].dims[0].attach_scale(file["time"])
        file.attrs.update(best=file["w"].ref, row=file["w"].regionref[1:2])
        file.create_dataset("all", (2,), h5py.ref_dtype)[0] = file["time"].ref
    qtool_command("quantize", "in.h5", *SCALE)
    with h5py.File(OUT) as file:
        assert file["w"].dims[0][0].name == file[file["all"][0]].name == "/time"
        assert h5py.h5ds.is_attached(file["w"].id, file["time"].id, 0)
        assert file[file.attrs["best"]].name == "/w" and not file["all"][1]
        same(file["w"][file.attrs["row"]], codes(floats(3, 2))[1:2])


def test_links_and_cycles(qtool_command):
    x = floats(4, 3)
    with h5py.File("in.h5", "w") as file:
        file["a/w"] = x
        file.update({"tied": file["a/w"], "b": file["a"], "a/up": file["/"]})
        soft = {"soft": "/a/w", "a/near": "w", "gone": "/nowhere", "loop": "/loop"}
        file.update({name: h5py.SoftLink(target) for name, target in soft.items()})
    report = json.loads(qtool_command("quantize", "in.h5", "--axis", 0, "--json").stdout)
    assert [tensor["name"] for tensor in report["tensors"]] == ["a/w"]
    with h5py.File(OUT) as file:
        assert file["tied"] == file["b/w"] == file["a/up/a/w"] == file["soft"] == file["a/w"]
        assert file["tied"].dtype == np.uint8
        assert {name: file.get(name, getlink=True).path for name in soft} == soft
    qtool_command("dequantize", f"{OUT}:/a/w", "-o", "first.npy")
    for name in ("tied", "b/near"):
        qtool_command("dequantize", f"{OUT}:{name}", "-o", "other.npy")
        same(np.load("other.npy"), np.load("first.npy"))


def test_twenty_thousand_scales_and_the_way_back(qtool_command):
    np.save("in.npy", floats(20_000, 3))
    for suffix in ("h5", "npy"):
        qtool_command("quantize", "in.npy", "--axis", 0, "-o", f"q.{suffix}")
        qtool_command("dequantize", f"q.{suffix}", "-o", f"back.{suffix}")
    with h5py.File("q.h5") as quantized, h5py.File("back.h5") as back:
        assert quantized["data.scale"].shape == quantized["data.offset"].shape == (20_000,)
        assert list(back) == ["data"] and not back["data"].attrs
        same(back["data"][...], np.load("back.npy"))


def test_keras_bfloat16(qtool_command):
    x = np.float32([[1.25, -3], [0.5, 8]])
    with h5py.File("m.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = x.astype(ml_dtypes.bfloat16).view("V2")
        file["layers/dense/vars/0"].attrs["dtype"] = "bfloat16"
    assert b"--fake" in qtool_command("quantize", "m.weights.h5", *SCALE).stderr
    with h5py.File("m.quantized.weights.h5") as file:
        same(file["layers/dense/vars/0"][...], codes(x))
        assert "dtype" not in file["layers/dense/vars/0"].attrs
    qtool_command("quantize", "m.weights.h5", *SCALE, "--fake")
    with h5py.File("m.quantized.weights.h5") as file:
        kernel = file["layers/dense/vars/0"]
        assert kernel.dtype == "V2" and dict(kernel.attrs) == {"dtype": "bfloat16"}
        same(kernel[...].view(ml_dtypes.bfloat16).astype("f4"), np.float32([[1, -3], [0.5, 8]]))


def test_a_missing_filter_names_its_package(qtool_command):
    with h5py.File("in.h5", "w") as file:
        options = {"compression": 32999, "allow_unknown_filter": True}
        file.create_dataset("w", (4,), "f4", **options).id.write_direct_chunk((0,), b"?" * 9)
    assert "hdf5plugin" in refused(qtool_command, "quantize", "in.h5")


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_data_in_other_files(qtool_command, kind):
    x = floats(4, 3)
    os.mkdir("data")
    with h5py.File("data/other", "w") as file:
        file["x"] = x
    with h5py.File("data/in.h5", "w") as file:
        file["local"] = x
        if kind == "link":
            file["w"] = h5py.ExternalLink("other", "/x")
        elif kind == "storage":
            x.tofile("data/other")
            file.create_dataset("w", x.shape, "f4", external=[("other", 0, x.nbytes)])
        else:
            layout = h5py.VirtualLayout(x.shape, "f4")
            layout[:] = h5py.VirtualSource("other", "x", x.shape)
            file.create_virtual_dataset("w", layout)
    for spec in ("data/in.h5", "data/in.h5:w"):
        assert "--follow-external" in refused(qtool_command, "quantize", spec)
    qtool_command("quantize", "data/in.h5:local", "-o", "local.npy")
    follow = ("quantize", "data/in.h5", *SCALE, "--follow-external")
    assert "--force" in refused(qtool_command, *follow, "-o", "data/other")
    qtool_command(*follow, "-o", "out.h5")
    os.remove("data/other")
    with h5py.File("out.h5") as file:
        same(file["w"][...], codes(x))
    if kind != "link":
        assert "missing" in refused(qtool_command, *follow)


@pytest.mark.parametrize("theirs", ["scale", "qtool", "w.scale"])
def test_a_clash_with_the_users_names(qtool_command, theirs):
    with h5py.File("in.h5", "w") as file:
        file["w"] = floats(4)
        (file if theirs == "w.scale" else file["w"].attrs)[theirs] = 3
    assert repr(theirs) in refused(qtool_command, "quantize", "in.h5")


def test_what_another_format_cannot_hold_is_named(qtool_command):
    with h5py.File("in.h5", "w") as file:
        file.update(w=floats(4), labels="cat")
        file["w"].attrs["units"] = "K"
    warning = qtool_command("quantize", "in.h5", "-o", "out.npz").stderr
    assert b"'labels'" in warning and b"the attributes of 'w'" in warning


def test_another_file_that_changes_during_a_run(folder):
    floats(4).tofile("other")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", (4,), "f4", external=[("other", 0, 16)])
    with closing(formats.open_input("in.h5", ReadOptions(follow_external=True))) as source:
        source.finish()
        floats(5).tofile("other")
        with pytest.raises(InputError, match="other changed"):
            source.finish()


def test_an_input_that_changes_during_the_copy_of_its_attributes(run, monkeypatch):
    with h5py.File("in.h5", "w") as file:
        file["w"] = floats(4)
    monkeypatch.setattr(objects, "copy_attributes", lambda *_: os.utime("in.h5", (0, 0)))
    assert "changed" in run("quantize in.h5", status=2).stderr
    assert os.listdir() == ["in.h5"]


def test_a_damaged_chunk(qtool_command):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", (4,), "f4", compression="gzip").id.write_direct_chunk(
            (0,), b"?" * 9
        )
    assert "'w' is damaged" in refused(qtool_command, "quantize", "in.h5", *SCALE)


def test_damage_that_shows_only_while_copying_names_the_input(qtool_command):
    with h5py.File("in.h5", "w") as file:
        file.update(w=floats(4), text="words")
    Path("in.h5").write_bytes(Path("in.h5").read_bytes().replace(b"GCOL", b"????"))
    assert "in.h5, which may be damaged" in refused(qtool_command, "quantize", "in.h5")


@pytest.mark.parametrize("dtype", ["int2", "uint2", "int4", "e2m1", "e4m3fnuz", "e5m2fnuz"])
def test_types_that_numpy_lacks_come_back(run, dtype):
    with h5py.File("in.h5", "w") as file:
        file["w"] = floats(7, 9)
        file.create_dataset("chunked", data=floats(7, 9), chunks=(7, 2), compression="gzip")
    for suffix in ("h5", "npz"):
        run(f"quantize in.h5 --dtype {dtype} --axis 0 -o q.{suffix}")
        run(f"dequantize q.{suffix} -o back.{suffix}")
    with h5py.File("back.h5") as file, np.load("back.npz") as wanted:
        for name in ("w", "chunked"):
            same(file[name][...], wanted[name])


def contents(name, values, **storage):
    """What `compare` sees of a dataset that is no tensor."""
    with h5py.File(name, "w") as file:
        file.update({"a": [1.0, 2.0], "b": 2.0})
        file.create_dataset("x", data=values(file) if callable(values) else values, **storage)
    with closing(formats.open_input(name, ReadOptions())) as source:
        description, pieces = source.opaque("x")
        return description, b"".join(pieces)


def text(*words):
    return np.array(words, h5py.string_dtype())


def ragged(*rows):
    return np.array([np.int32(row) for row in rows], h5py.vlen_dtype("i4"))


PAIR = [("a", "i1"), ("b", "f8", (2,))]
NAMED = [("a", "i1"), ("b", h5py.string_dtype())]
DIFFERENT = {
    "complex": (np.complex64([[1, 2j], [3, 4]]), np.complex64([[1, 2j], [3, 4 + 1j]])),
    "shape": (np.complex64([[1, 2j]]), np.complex64([[1], [2j]])),
    "text": (text("ab", "c"), text("a", "bc")),
    "bytes": (np.array([b"ab", b"c"]), np.array([b"ab", b"d"])),
    "opaque": (np.array([b"abc"], "V3"), np.array([b"abd"], "V3")),
    "compound": (np.array([(1, (2, 3))], PAIR), np.array([(1, (2, 4))], PAIR)),
    "compound with text": (np.array([(1, "x")], NAMED), np.array([(1, "y")], NAMED)),
    "ragged": (ragged([1], [2, 3]), ragged([1, 2], [3])),
    "enumeration": tuple(np.array([0], h5py.enum_dtype({word: 0})) for word in ("red", "blue")),
    "references": tuple(lambda f, n=n: np.array([f[n].ref], h5py.ref_dtype) for n in "ab"),
    "regions": tuple(
        lambda f, n=n: np.array([f["a"].regionref[n:]], h5py.regionref_dtype) for n in (0, 1)
    ),
}


@pytest.mark.parametrize("kind", DIFFERENT)
def test_what_is_no_tensor_is_compared_by_its_values(folder, kind):
    one, other = DIFFERENT[kind]
    columns = (2, 1) if kind == "complex" else True
    assert contents("a.h5", one) == contents("b.h5", one, chunks=columns, compression="gzip")
    assert contents("a.h5", one) != contents("b.h5", other)


def test_byte_order_and_padding_are_no_difference(folder):
    values = np.array([(1, (2, 3))], PAIR)
    padded = values.astype(np.dtype([("a", "i1"), ("b", ">f8", (2,))], align=True))
    assert contents("a.h5", values) == contents("b.h5", padded)
    assert contents("a.h5", "one word") != contents("b.h5", "another")
