"""Finding OpenCL devices, and what each can do exactly."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from qtool.cl.tuning import FOR_CPU, FOR_GPU, FOR_NVIDIA, Tuning
from qtool.errors import DeviceError, InputError

HOW_TO_GET = (
    "install your GPU's OpenCL driver, or one for the CPU: qtool's `opencl` extra, or the system "
    "package pocl-opencl-icd. --device cpu needs none"
)
FEATURES = ("division", "float64", "denormals", "ptx")
GROUP_SIZE = 128  # work-items in a work-group, where the driver allows so many


@contextmanager
def _default_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable that a library reads as it starts, unless the user has.

    An empty one is hidden from it: with an empty OCL_ICD_FILENAMES, the loader corrupts memory.
    """
    given = os.environ.pop(name, None)
    if wanted := value if given is None else given:
        os.environ[name] = wanted
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if given is not None:
            os.environ[name] = given


# pyopencl's own caches fail when they are damaged or read-only, and qtool has one that does not.
with _default_variable("PYOPENCL_NO_CACHE", "1"):
    try:
        import pyopencl
    except (ImportError, OSError) as error:
        raise DeviceError(f"pyopencl does not load ({error}): {HOW_TO_GET}") from error

cl: Any = pyopencl


@cache
def _first_process() -> int:
    """Return the process that first called a driver. A forked child inherits this answer."""
    return os.getpid()


@contextmanager
def reported(what: str) -> Iterator[None]:
    """Turn a driver's errors into qtool's. This surrounds every call to a driver."""
    if _first_process() != os.getpid():  # a child lacks the driver's threads, and would hang
        raise DeviceError(
            "OpenCL cannot be used in a process that was forked after its parent used it: start "
            'processes with multiprocessing\'s "spawn" method, or use the device "cpu"'
        )
    try:
        yield
    except cl.Error as error:
        found = str(error).splitlines()[0].partition(" - ")[0]  # --debug shows the build log
        raise DeviceError(f"OpenCL failed on {what}: {found}. Try --device cpu") from error


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child runs its parent's exit handlers too
        shutil.rmtree(folder, ignore_errors=True)


def _driver_of_the_extra() -> str:
    """Return the library of the `opencl` extra, or "". Its own .icd file has a wrong path."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("intel-opencl-rt") or ():
            if file.name == "libintelocl.so":
                return os.path.realpath(str(file.locate()))
    return ""


@cache
def devices() -> list[Any]:
    """Return the devices of every driver that loads, each once. There is at least one."""
    # PoCL cannot start without a folder to build in, and trusts what it finds there.
    scratch = tempfile.mkdtemp(prefix="qtool-pocl-")
    atexit.register(_remove, scratch, os.getpid())
    found: dict[int, Any] = {}
    with (
        _default_variable("POCL_CACHE_DIR", scratch),
        _default_variable("OCL_ICD_FILENAMES", _driver_of_the_extra()),
        suppress(cl.Error),
    ):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found |= {device.int_ptr: device for device in platform.get_devices()}
    if not os.listdir(scratch):
        os.rmdir(scratch)
    if not found:
        raise DeviceError(f"there is no OpenCL device: {HOW_TO_GET}")
    return list(found.values())


def describe(device: Any) -> str:
    driver = f"{device.platform.name.strip()} {device.driver_version.strip()}"
    return f"{device.name.strip()} ({driver})"


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def check_linker(device: Any) -> None:
    """Refuse PoCL if there is no `ld`: it links with that, and may abort the process."""
    is_pocl = device.platform.name == "Portable Computing Language"
    if is_pocl and not is_gpu(device) and not shutil.which("ld"):
        raise DeviceError(
            "PoCL needs the linker `ld`, which is not on PATH: install binutils or use --device cpu"
        )


def disabled_features() -> frozenset[str]:
    names = frozenset(os.environ.get("QTOOL_CL_DISABLE", "").lower().replace(",", " ").split())
    if unknown := names.difference(FEATURES):
        raise InputError(
            f"QTOOL_CL_DISABLE names {min(unknown)!r}: choose from {', '.join(FEATURES)}"
        )
    return names


class Traits(NamedTuple):
    """What the kernels may rely on."""

    division: bool  # correctly rounded
    float64: bool
    denormals: bool
    ptx: int  # an NVIDIA GPU's compute capability times ten, else 0
    gpu: bool
    units: int  # compute units: a CPU's cores, or a GPU's multiprocessors
    tuning: Tuning
    group_size: int = GROUP_SIZE

    def within(self, limit: int) -> Traits:
        """Return these traits with work-groups of the largest power of two up to `limit`.

        The PTX kernels need full work-groups, so smaller ones do without them.
        """
        size = min(self.group_size, 1 << limit.bit_length() - 1)
        return self._replace(group_size=size, ptx=self.ptx if size == GROUP_SIZE else 0)

    @classmethod
    def of(cls, device: Any, disabled: frozenset[str]) -> Traits:
        single, extensions = device.single_fp_config, device.extensions.split()
        ptx, nvidia = 0, device.platform.name == "NVIDIA CUDA"
        if nvidia and "ptx" not in disabled:
            ptx = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        rounded = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        return cls(
            division=bool(single & rounded) and "division" not in disabled,
            float64="cl_khr_fp64" in extensions and "float64" not in disabled,
            denormals=bool(single & cl.device_fp_config.DENORM) and "denormals" not in disabled,
            ptx=ptx,
            gpu=is_gpu(device),
            units=device.max_compute_units,
            tuning=FOR_NVIDIA if nvidia else FOR_GPU if is_gpu(device) else FOR_CPU,
        ).within(min(device.max_work_group_size, device.max_work_item_sizes[0]))
