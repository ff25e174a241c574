"""The wheel for Windows, under Wine, gives the bytes that this system gives."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import gguf_models
import h5py
import numpy as np
import pytest
from conftest import DATA, ROOT
from file_helpers import checkpoint, floats, snapshot

pytestmark = pytest.mark.windows

WINE = ROOT / ".wine"
PYTHON = ["wine", WINE / "python/python.exe", "-P"]
QTOOL = [*PYTHON, "-m", "qtool"]
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "LANG": "C.UTF-8",
    "PYTHONPATH": f"Z:{WINE / 'packages'}",
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "ucrtbase=n,b",  # NumPy needs more of the C runtime than Wine's has
    "WINEPREFIX": str(WINE / "prefix"),
}
# Python takes a while to start under Wine, so one process runs many commands.
MANY = """
import sys
from qtool.cli import cli
for command in sys.stdin.read().splitlines():
    assert not cli(command.split(), standalone_mode=False, windows_expand_args=False), command
"""
FORMATS = "npy npz safetensors bin csv hex h"
COMMANDS = [
    *(f"quantize x.npy --dtype int8 --scale 0.25 -o q.{suffix}" for suffix in FORMATS.split()),
    *(f"dequantize q.{suffix} -o {suffix}.npy" for suffix in ("npz", "safetensors", "h")),
    "cast q.hex --dtype int16 -o hex.npy",
    "cast q.csv --dtype int16 -o csv.npy",
    "quantize x.npy --dtype int4 --block-size 32 --calibrate mse --threads 4 -o mse.npy",
    "quantize big.npy --axis 1 --threads 4 -o columns.npz",
    "cast fortran.npy --dtype bfloat16 -o bfloat16.safetensors",
    "requantize-gemm a.npy b.npy --multiplier 0.01 --match tflite -o product.npy",
    "quantize in.h5 --dtype int8 -o out.h5",
    "dequantize out.h5 -o h5.npz",
    "quantize model --dtype int8 --tensor *.weight -o folder/",
    "cast model --dtype float16 -o folder/ --force",
    "quantize m.gguf --scheme Q4_K_M -o mix.gguf",
    "trace small.tflite image.npy -o layers.npz",
]


def windows(*command, status=0, **options):
    # Wine takes only pipes and files for the standard streams.
    options = {"input": b"", "env": ENVIRONMENT} | options
    done = subprocess.run(command, capture_output=True, timeout=900, **options)
    assert done.returncode == status, (done.stdout + done.stderr).decode(errors="replace")
    return done


def write_inputs():
    np.save("x.npy", floats(64, 256))
    np.save("big.npy", floats(1500, 1024))
    np.save("fortran.npy", np.asfortranarray(floats(1200, 1024)))
    np.save("a.npy", floats(40, 70).astype(np.int8))
    np.save("b.npy", floats(70, 33).astype(np.int8))
    np.save("image.npy", np.arange(192).astype(np.int8))
    with h5py.File("in.h5", "w") as file:
        file["plain"] = floats(8, 8)
        file.create_dataset("group/packed", data=floats(40, 40), compression="gzip")
    checkpoint("model")
    Path("model/1_Pooling").mkdir()
    Path("model/1_Pooling/config.json").write_text("{}")
    gguf_models.write("m.gguf", {"blk.0.attn_q.weight": gguf_models.noise("q", 16, 256)})
    shutil.copy(DATA / "small.tflite", ".")


def test_every_operation_and_format_gives_the_same_bytes(run, folder, monkeypatch):
    written = []
    for name in ("here", "there"):
        (folder / name).mkdir()
        monkeypatch.chdir(folder / name)
        write_inputs()
        if name == "here":
            for command in COMMANDS:
                run(command)
        else:
            lines = "\n".join(f"{command} --device cpu" for command in COMMANDS)
            windows(*PYTHON, "-c", MANY, input=lines.encode())
        files = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".h5"]
        written.append({str(path): path.read_bytes() for path in files})
    here, there = written
    assert here.keys() == there.keys()
    assert [name for name in here if here[name] != there[name]] == []


def test_the_kernels_equal_numpy_on_every_instruction_set():
    tests = ROOT / "tests/devices/test_native.py"
    options = "-q", "-p", "no:cacheprovider", "-k", "test_kernels_equal_the_reference"
    assert b" passed" in windows(*PYTHON, "-m", "pytest", f"Z:{tests}", *options).stdout


def test_pipes_carry_bytes_unchanged(folder):
    codes = np.arange(256, dtype=np.uint8)  # line ends and Ctrl-Z among them
    np.save("in.npy", codes)
    with h5py.File("in.h5", "w") as file:
        file["codes"] = codes
    for name in ("in.npy", "in.h5"):
        done = windows(*QTOOL, "cast", "-", "--dtype", "uint8", input=Path(name).read_bytes())
        assert done.stdout == Path("in.npy").read_bytes()


def test_a_closed_pipe_gives_its_status(folder):
    np.save("in.npy", floats(2000, 1000))
    command = [*QTOOL, "cast", "in.npy", "--dtype", "float64", "-o", "-"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize("name", ["in.npz", "in.h5"])
def test_an_open_input_is_replaced(run, name):
    np.save("x.npy", np.float32([1, 2]))
    run(f"cast x.npy --dtype float32 -o {name}")
    windows(*QTOOL, "quantize", name, "--scale", "0.5", "--tensor", "*", "-o", name, "--force")
    assert sorted(os.listdir()) == [name, "x.npy"]
    run(f"cast {name} --dtype int8 -o codes.npy")
    assert np.load("codes.npy").tolist() == [2, 4]


def test_drive_letters_the_null_device_and_any_text(folder):
    np.savez("in.npz", **{"größe π": np.float32([1, 2]), "other": np.float32([3])})
    Path("Z").touch()  # so that the drive's colon could be taken for that of FILE:NAME
    whole = "Z:" + str(folder / "in.npz").replace("/", "\\")
    report = json.loads(
        windows(*QTOOL, "quantize", f"{whole}:größe π", "-o", "nul", "--json").stdout
    )
    assert (report["device"], len(report["tensors"])) == ("cpu-vectorised", 1)
    assert "größe π" in windows(*QTOOL, "inspect", whole).stdout.decode()
    assert (
        b"Z:\\missing.npy: No such"
        in windows(*QTOOL, "inspect", "Z:\\missing.npy", status=2).stderr
    )


@pytest.mark.parametrize("signal, status", [("SIGINT", 130), ("SIGBREAK", 149)])
def test_a_signal_leaves_nothing_behind(folder, signal, status):
    np.save("in.npy", floats(4))
    before = snapshot(".")
    program = f"""
import signal, qtool.__main__, qtool.storage.disk as disk
disk.Region.write = lambda *_: signal.raise_signal(signal.{signal})
qtool.__main__.main()
"""
    windows(*PYTHON, "-c", program, "quantize", "in.npy", status=status)
    assert snapshot(".") == before


def test_the_console_shows_any_text_and_takes_no_binary(folder):
    np.savez("in.npz", **{"größeπ": np.float32([1, 2])})

    def shown(*arguments):
        screen, terminal = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        subprocess.run([*QTOOL, *arguments], env=ENVIRONMENT, timeout=120, **streams)
        text = os.read(screen, 1 << 16).decode()
        os.close(terminal)
        os.close(screen)
        return text

    assert "größeπ" in shown("inspect", "in.npz")
    assert "terminal" in shown("quantize", "in.npz", "-o", "-")
