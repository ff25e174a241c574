"""How the cl device finds a driver, builds and caches programs, and survives its failures."""

import ctypes
import os
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from opencl_cases import in_new_process, run

import qtool
from qtool.devices import open_device
from qtool.errors import DeviceError
from qtool.ops.cast import Cast
from qtool.types.table import BFLOAT16, FLOAT32


def test_a_driver_error_is_reported_and_the_device_lives_on(cl, monkeypatch):
    from qtool.cl import driver

    op, chunk = Cast(FLOAT32, BFLOAT16), (0, 3, np.float32([1, 2, 3]), np.empty(3, np.uint16))
    with monkeypatch.context() as patch:  # a buffer of no bytes is an error to every driver
        empty = lambda *_, **__: driver.cl.Buffer(cl.programs.context, 0, 0)  # noqa: E731
        patch.setattr(driver.cl, "enqueue_nd_range_kernel", empty)
        with pytest.raises(DeviceError, match=r"OpenCL failed on .*INVALID_BUFFER_SIZE"):
            run(cl, op, *chunk)
    run(cl, op, *chunk)


def check_an_exit():
    """End with status 1 if pinned memory is dropped, since pyopencl then queues a command."""
    from qtool.cl import driver

    watchers, map_buffer = [], driver.cl.enqueue_map_buffer
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(watchers))  # they must outlive every module

    def watched(*arguments):
        array, event = map_buffer(*arguments)
        watchers.append(weakref.ref(array, lambda _, end=os._exit: end(1)))
        return array, event

    with mock.patch.object(driver.cl, "enqueue_map_buffer", watched):
        qtool.cast([1.5], "bfloat16", device="cl")
    assert watchers


def test_an_exit_gives_the_driver_no_work(cl):
    """Intel's driver aborts the process if it is unloaded while a command is under way."""
    in_new_process("test_opencl_driver.check_an_exit()")


@pytest.mark.parametrize("failure", [DeviceError("a failure"), SystemExit(130)])
def test_a_chunk_that_fails_leaves_the_driver_no_work(cl, monkeypatch, failure):
    from qtool.cl import driver

    events, enqueue = [], driver.cl.enqueue_nd_range_kernel

    def start_and_fail(*arguments, **options):
        events.append(enqueue(*arguments, **options))
        raise failure

    map_buffer = mock.Mock(wraps=driver.cl.enqueue_map_buffer)
    monkeypatch.setattr(cl, "_idle", [])
    monkeypatch.setattr(driver.cl, "enqueue_map_buffer", map_buffer)
    monkeypatch.setattr(driver.cl, "enqueue_nd_range_kernel", start_and_fail)
    with pytest.raises(type(failure)):
        run(cl, Cast(FLOAT32, BFLOAT16), 0, 1, np.float32([1]), np.empty(1, "u2"))
    assert events[0].command_execution_status == driver.cl.command_execution_status.COMPLETE
    assert {call.args[1].map_count for call in map_buffer.call_args_list} == {0}


def check_a_forked_child():
    """The child is refused, and its exit leaves the parent's driver and build folder alone."""
    x, op = np.float32([1, 2]), Cast(FLOAT32, BFLOAT16)
    device = open_device("cl")[0]
    run(device, op, 0, 2, x, np.empty(2, "u2"))
    if not (child := os.fork()):
        signal.alarm(60)  # ends a child that hangs
        with pytest.raises(DeviceError, match=r"forked .* \"spawn\""):
            qtool.cast(x, dtype="bfloat16", device="cl")
        with pytest.raises(DeviceError, match="forked"):
            run(device, op, 0, 2, x, np.empty(2, "u2"))
        assert qtool.cast(x, dtype="int8").data.tolist() == [1, 2]
        sys.exit()
    folders = os.listdir(os.environ["TMPDIR"])
    assert os.waitpid(child, 0)[1] == 0
    assert os.listdir(os.environ["TMPDIR"]) == folders
    run(device, op, 0, 2, x, np.empty(2, "u2"))


def test_a_child_forked_after_the_device_was_used_gets_an_error(cl, tmp_path):
    in_new_process("test_opencl_driver.check_a_forked_child()", TMPDIR=str(tmp_path))


def test_selectors(cl):
    from qtool.devices.opencl import list_devices

    listed = list_devices()
    assert [open_device(f"cl:{n}")[0].description for n in range(len(listed))] == listed
    assert open_device(f"cl:{listed.index(cl.description)}")[0] is cl
    with pytest.raises(DeviceError, match=f"no device cl:{len(listed)}: cl:0 is "):
        open_device(f"cl:{len(listed)}")
    if cl.traits.gpu:
        assert open_device("cl:gpu")[0] is cl
    else:
        with pytest.raises(DeviceError, match="no device cl:gpu"):
            open_device("cl:gpu")


@pytest.fixture
def convert(cl, folder, qtool_command):
    """Runs a small conversion in a new process, whose caches are all under ./cache."""
    np.save("in.npy", np.float32([0.5, -1, 300]))

    def run(out="out.npy", device="cl", status=0, **env):
        env = {"XDG_CACHE_HOME": str(folder / "cache"), "QTOOL_CACHE_DIR": "", **env}
        arguments = "cast", "in.npy", "--dtype", "int16", "-o", out, "-d", device, "-q"
        done = qtool_command(*arguments, env=env, status=status)
        if not status:
            assert not done.stderr
            assert np.load(out).tolist() == [0, -1, 300]
        return done.stderr.decode()

    return run


def test_the_cache_is_shared_reused_and_repaired(convert, folder):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(convert, ["a.npy", "b.npy", "c.npy"]))
    # With several drivers there is a second program, which tried the compiler.
    entry = max((folder / "cache/qtool").iterdir(), key=lambda path: path.stat().st_size)
    first = entry.stat().st_ino
    convert()
    assert entry.stat().st_ino == first
    damaged = entry.read_bytes()[:-100]
    entry.write_bytes(damaged)
    convert()
    assert entry.read_bytes() != damaged


def test_a_cache_that_cannot_be_written_costs_only_a_build(convert, folder):
    (folder / "cache").write_text("a file, so that not even root can make folders in it")
    convert()


def test_without_a_driver_the_message_says_how_to_get_one(convert, folder):
    from qtool.cl.driver import cl

    if list(Path(cl.__file__).parent.glob(".libs/*.icd")):
        pytest.skip("the pocl extra's driver cannot be hidden")
    (folder / "vendors").mkdir()
    (folder / "vendors/broken.icd").write_text(str(folder / "missing.so"))
    hidden = {"OCL_ICD_VENDORS": str(folder / "vendors"), "OCL_ICD_FILENAMES": ""}
    message = convert(status=3, **hidden)
    assert "`opencl` extra" in message and "pocl-opencl-icd" in message
    convert(device="auto", **hidden)


@pytest.mark.parametrize(
    "given, extra, seen",
    [(None, "", None), ("", "a.so", None), (None, "a.so", "a.so"), ("b.so", "a.so", "b.so")],
)
def test_the_loader_never_gets_an_empty_list_of_drivers(monkeypatch, given, extra, seen):
    from qtool.cl import driver

    def get_platforms():
        assert os.environ.get("OCL_ICD_FILENAMES") == seen
        return []

    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    if given is not None:
        monkeypatch.setenv("OCL_ICD_FILENAMES", given)
    monkeypatch.setattr(driver, "_driver_of_the_extra", lambda: extra)
    monkeypatch.setattr(driver.cl, "get_platforms", get_platforms)
    with pytest.raises(DeviceError, match="there is no OpenCL device"):
        driver.devices.__wrapped__()
    assert os.environ.get("OCL_ICD_FILENAMES") == given


def test_pocl_without_a_linker_names_binutils(cl, convert, folder):
    from qtool.devices.opencl import list_devices

    numbers = [n for n, name in enumerate(list_devices()) if "Portable Computing Language" in name]
    if not numbers:
        pytest.skip("only PoCL needs ld")
    assert "binutils" in convert(device=f"cl:{numbers[0]}", status=3, PATH=str(folder))


@pytest.mark.parametrize("is_gpu", [False, True])
def test_a_driver_that_builds_nothing_is_passed_over(cl, monkeypatch, is_gpu):
    from qtool.cl import driver
    from qtool.devices import opencl

    broken, working = (opencl.OpenCL(cl.programs.device, frozenset()) for _ in range(2))
    broken.programs._options.append("-Dkernel=nonsense")
    working.traits = working.traits._replace(gpu=False)
    monkeypatch.setattr(driver, "devices", lambda: [broken, working])
    monkeypatch.setattr(driver, "is_gpu", lambda device: is_gpu and device is broken)
    monkeypatch.setattr(opencl, "_open", lambda number, _: driver.devices()[number])
    monkeypatch.setattr(opencl, "_works", opencl._works.__wrapped__)
    device, notice = open_device("cl")
    assert device is working and bool(notice) == is_gpu
    with pytest.raises(DeviceError, match="cannot build any program"):
        run(broken, Cast(FLOAT32, BFLOAT16), 0, 1, np.float32([1]), np.empty(1, "u2"))
