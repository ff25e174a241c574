"""Chooses which kernel cases run on OpenCL, where nearly each one costs a second to build.

Every case goes through the device's host code with a queue that only takes notes. The notes say
which programs and launch geometries the case needs. A few cases then cover what all would.
"""

import copy
import os
import subprocess
import sys
from typing import NamedTuple

from conftest import require_device
from kernel_check import check

from qtool.errors import DeviceError
from qtool.ops.base import Chunk, Parameters, Tally

# The defines that decide which work-item touches which value, and how it finds the value's block.
GEOMETRY = ("DIMENSIONS", "ALONG_VECTOR", "WIDE_INDEX", "PATCH_COLUMNS", "TEAM")


class Launch(NamedTuple):
    kernel: str
    defines: tuple
    path: object  # what the arguments add to the geometry

    def geometry(self):
        """The launch's class, and apart from that, whether it checks for the chunk's end."""
        defines = dict(self.defines)
        way = *map(defines.get, GEOMETRY), defines.get("WIDTH") == 1, self.path
        return {(self.kernel, *way), (self.kernel, defines.get("RAGGED"))}

    def switches(self):
        """The value of each type and switch, apart from the others."""
        skipped = (*GEOMETRY, "RAGGED", "VECTORS")
        return {(self.kernel, *define) for define in self.defines if define[0] not in skipped}


class Notes:
    """Stands in for a Queue, and builds nothing."""

    def __init__(self, traits):
        self.traits, self.launches = traits, []

    def launch(self, kernel, defines, groups, *arguments):
        assert min(groups) >= 1
        path = None
        if kernel in ("ranges", "costs"):  # whether the walk is from one vector to the next
            path = arguments[4][0] == 1
        if kernel == "quantize_blocks":  # whether teams are of one, and loop, and have idle members
            length, team = arguments[3] // defines["WIDTH"], 1 << arguments[4]
            path = team == 1, length > team, length % team > 0
        self.launches.append(Launch(kernel, tuple(defines.items()), path))

    def finish(self, counted=True):
        return Tally()

    def __getattr__(self, name):
        return lambda *arguments: None


def launches(device, case):
    notes = Notes(device.traits)
    device.launcher(case.op)(notes, case.chunk._replace(out=case.chunk.out.copy()))
    return notes.launches


def covering(device, cases, features):
    """Cases that between them have all the `features(launch)` of `cases`, with few programs."""
    options = []
    for case in cases:
        found = launches(device, case)
        programs = {launch[:2] for launch in found}
        options.append((case, programs, set().union(*map(features, found))))
    chosen, built, covered = [], set(), set()

    def worth(option):
        case, programs, has = option
        return len(has - covered) / (len(programs - built) + 0.1), case.chunk.count

    while options := [option for option in options if option[2] - covered]:
        case, programs, has = max(options, key=worth)
        chosen.append(case)
        built |= programs
        covered |= has
    return chosen


def device_with(**traits):
    """The cl device as if it had other traits. A CPU can so take a GPU's launch geometry."""
    device = copy.copy(require_device("cl"))
    device.traits, device._idle, device._spares = device.traits._replace(**traits), [], {}
    return device


def in_new_process(call, command=(), **env):
    """Run "module.function(...)" of a test module where the driver starts afresh."""
    script = f"import {call.partition('.')[0]}; {call}"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    subprocess.run([*command, sys.executable, "-c", script], env=env, check=True, timeout=900)


def check_all(device, cases):
    assert cases
    for name, op, chunk in cases:
        try:
            check(device.prepare(op), op, chunk)
        except (AssertionError, DeviceError) as error:
            error.add_note(name)
            raise


def run(device, op, *chunk, **parameters):
    scales = {name: Parameters(scale) for name, scale in parameters.items()}
    check(device.prepare(op), op, Chunk(*chunk, **scales))
