"""A run writes a complete output, or leaves everything as it was."""

import os
import pty
import resource
import signal
import stat
import subprocess
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import COMMAND
from file_helpers import SCALE, codes, floats, npy_bytes, refused, same, snapshot, write_all

from qtool.arrays import Entry, Memory
from qtool.types.table import FLOAT32

OUTPUTS = ["out.npy", "out.bin", "out.npz", "out.h5", "out.safetensors", "out/"]

# Python imports this at start-up. It makes the third chunk of cpu-ref go wrong, or an import.
FAULT = """
import enum, itertools, os, sys, time, weakref
from qtool.devices.cpu_ref import Reference
from qtool.errors import DeviceError

calls, prepare = itertools.count(), Reference.prepare

def stop(number):
    os.kill(os.getpid(), number)
    time.sleep(0.1)

def faulty(self, op):
    kernel = prepare(self, op)
    def run(chunk):
        if next(calls) == 2:
            if os.environ["FAULT"] == "device":
                raise DeviceError("the device was lost")
            if os.environ["FAULT"] == "finalizer":
                weakref.finalize(set(), stop, 15)
            else:
                stop(int(os.environ["FAULT"]))
        return kernel(chunk)
    return run

Reference.prepare = faulty

def make_enum(*args, make=enum.EnumType.__call__, **kwargs):
    if sys._getframe(1).f_code.co_name == "_call_with_frames_removed":  # called by an extension
        stop(15)
    return make(*args, **kwargs)

if os.environ["FAULT"] == "extension":
    enum.EnumType.__call__ = make_enum
"""


def with_earlier(output):
    """Arguments of a run of many chunks, whose output is already there."""
    np.save("in.npy", floats(1 << 21))
    write_all(output, [Entry("data", Memory.of([1.0], FLOAT32))])
    return ("quantize", "in.npy", *SCALE, "-o", output, "--force")


def fault(tmp_path_factory, what):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(FAULT)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FAULT": what, "QTOOL_DEVICE": "cpu-ref"}


def limited(size):
    """Files cannot grow beyond `size`, which a program meets as it does a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_full_disk(qtool_command, output):
    message = refused(qtool_command, *with_earlier(output), preexec_fn=limited(100_000))
    assert output in message and "File too large" in message and ".tmp" not in message


@pytest.mark.parametrize("room", [10, 3000, 500_000])
def test_a_full_disk_while_hdf5_writes_its_own_structures(qtool_command, room):
    with h5py.File("in.h5", "w") as file:
        file.update({f"g{i}/text": "x" * 5000 for i in range(200)})
        file.create_dataset("w", data=floats(100), compression="gzip")
    message = refused(qtool_command, "quantize", "in.h5", preexec_fn=limited(room))
    assert message.endswith("in.quantized.h5: File too large")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_device_that_is_full(qtool_command):
    np.save("in.npy", floats(10))
    assert "No space left" in refused(qtool_command, "quantize", "in.npy", "-o", "/dev/full")


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_device_error_midway(qtool_command, tmp_path_factory, output):
    env = fault(tmp_path_factory, "device")
    assert "was lost" in refused(qtool_command, *with_earlier(output), status=3, env=env)


@pytest.mark.parametrize("output", ["out.npy", "out.h5", "out/"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_midway(qtool_command, tmp_path_factory, output, number):
    env = fault(tmp_path_factory, str(number.value))
    refused(qtool_command, *with_earlier(output), status=128 + number, env=env)


def test_a_signal_that_arrives_in_a_finalizer(qtool_command, tmp_path_factory):
    env = fault(tmp_path_factory, "finalizer")
    refused(qtool_command, *with_earlier("out.npy"), "--threads", 1, status=143, env=env)


def test_a_signal_that_arrives_while_an_extension_module_loads(qtool_command, tmp_path_factory):
    env = fault(tmp_path_factory, "extension")
    refused(qtool_command, *with_earlier("out.npy"), "--device", "cl", status=143, env=env)


@pytest.mark.parametrize("output", ["out.npy", "out.h5", "out/"])
def test_sigkill_leaves_only_a_temporary_name(qtool_command, tmp_path_factory, output):
    arguments, env = with_earlier(output), fault(tmp_path_factory, "9")
    before = snapshot(".")
    qtool_command(*arguments, status=-9, env=env)
    assert {p: data for p, data in snapshot(".").items() if ".qtool-" not in str(p)} == before


def test_ctrl_c_while_the_input_pipe_is_silent(folder):
    command = [COMMAND, "quantize", "-", *SCALE, "-o", "out.npy", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(npy_bytes(floats(1 << 22))[: 1 << 23])
        process.stdin.flush()  # returns once the run is under way: a pipe holds far less
        time.sleep(0.2)
        assert os.listdir()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == 130
        assert b'"error": "interrupted' in process.stdout.read()
    assert not os.listdir()


@pytest.mark.parametrize("size", [10, 1 << 21])
def test_a_failed_stream_is_cut_short(qtool_command, size):
    x = floats(size)
    x[-1] = np.nan
    sent = qtool_command("quantize", "-", *SCALE, input=npy_bytes(x), status=2).stdout
    assert len(sent) < size
    refused(qtool_command, "dequantize", "-", "--scale", 1, "-o", "out.npy", input=sent)


def test_a_reader_that_leaves(folder):
    np.save("in.npy", floats(1 << 22))
    command = [COMMAND, "quantize", "in.npy", *SCALE, "-o", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_replacing_the_input_needs_force(qtool_command, link):
    x = floats(10)
    np.save("in.npy", x)
    output = "link.npy" if link else "./in.npy"
    if link:
        link("in.npy", output)
    assert "--force" in refused(qtool_command, "quantize", "in.npy", *SCALE, "-o", output)
    qtool_command("quantize", "in.npy", *SCALE, "-o", output, "--force")
    same(np.load(output), codes(x))


def test_even_force_never_writes_over_an_input_in_place(run):
    np.save("in.npy", floats(10))
    with open("in.npy", "r+b") as file:
        result = run(f"quantize in.npy --force -o /dev/fd/{file.fileno()}", status=2)
    assert "is an input" in result.stderr
    same(np.load("in.npy"), floats(10))


def test_a_file_of_scales_is_an_input_too(qtool_command):
    np.save("in.npy", floats(2, 3))
    np.save("s.npy", np.float32([1, 2]))
    options = ("--axis", 0, "--scale", "s.npy", "-o", "s.npy")
    assert "--force" in refused(qtool_command, "quantize", "in.npy", *options)


def test_dev_null_a_fifo_and_a_symbolic_link_are_written_through(qtool_command):
    x = floats(10)
    np.savez("in.npz", w=x)
    qtool_command("quantize", "in.npz", "-o", "/dev/null")
    assert stat.S_ISCHR(os.stat("/dev/null").st_mode)
    os.mkdir("store")
    os.symlink("store/real.npy", "link.npy")
    qtool_command("quantize", "in.npz", *SCALE, "-o", "link.npy")
    assert os.path.islink("link.npy")
    same(np.load("store/real.npy"), codes(x))
    for name in ("fifo.npy", "fifo.npz", "fifo.safetensors"):
        os.mkfifo(name)
        got = []
        reader = threading.Thread(target=lambda n=name, got=got: got.append(Path(n).read_bytes()))
        reader.daemon = True
        reader.start()
        qtool_command("quantize", "in.npz", *SCALE, "-o", name)
        reader.join()
        qtool_command("quantize", "in.npz", *SCALE, "-o", f"store/{name}")
        assert got == [Path("store", name).read_bytes()] and Path(name).is_fifo()


def test_binary_data_never_goes_to_a_terminal(folder):
    np.save("in.npy", floats(10))
    ours, theirs = pty.openpty()
    command = [COMMAND, "quantize", "in.npy", "-o", "-"]
    done = subprocess.run(command, stdout=theirs, stderr=subprocess.PIPE)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 2 and b"terminal" in done.stderr


@pytest.mark.parametrize("output", ["out.npy", "out.npz", "out.h5", "out/"])
def test_new_files_respect_the_umask(qtool_command, output):
    np.save("in.npy", floats(10))
    qtool_command("quantize", "in.npy", "-o", output, umask=0o027)
    for path in [Path(output), *Path(output).glob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640)


def test_a_private_file_stays_private(qtool_command):
    arguments = with_earlier("out.npy")
    os.chmod("out.npy", 0o600)
    qtool_command(*arguments, umask=0o022)
    assert stat.S_IMODE(os.stat("out.npy").st_mode) == 0o600


@pytest.mark.parametrize("output", OUTPUTS)
def test_what_replaces_an_output_is_synced_first(folder, monkeypatch, output):
    data = Path(output, "model.safetensors" if output == "out/" else "")
    synced = []  # each synced file, with the one that had the output's name at that moment
    monkeypatch.setattr(
        os, "fsync", lambda d: synced.append((os.fstat(d).st_ino, data.stat().st_ino))
    )
    entries = [Entry("data", Memory.of([1.0], FLOAT32))]
    write_all(output, entries)
    earlier = data.stat().st_ino
    write_all(output, entries, force=True)
    assert (data.stat().st_ino, earlier) in synced and data.stat().st_ino != earlier


@pytest.mark.parametrize(
    ("output", "words"),
    [("no/where.npy", "does not exist"), ("out.pt", ".safetensors"), ("dir.npy", "Is a directory")],
)
def test_a_dry_run_refuses_what_the_run_would(qtool_command, output, words):
    np.save("in.npy", floats(10))
    os.mkdir("dir.npy")
    assert words in refused(qtool_command, "quantize", "in.npy", "-o", output, "--dry-run")
