"""How the processes of torchrun join, and how they end."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.consumers

# After qtool's own exit handler, it writes down whether the threads of qtool's group have stopped.
PROGRAM = """
import atexit, json, os, pathlib, sys, time, torch
from torch import distributed

def threads():
    count = 0
    for name in pathlib.Path("/proc/self/task").glob("*/comm"):
        try:
            count += "gloo" in name.read_text()
        except OSError:  # it has just ended
            pass
    return count

@atexit.register
def tell():
    deadline = time.monotonic() + 5  # /proc lists a thread for a moment after it was joined
    while threads() >= working and time.monotonic() < deadline:
        time.sleep(0.01)
    found["stopped"] = threads() < working
    pathlib.Path(f"{os.environ['RANK']}.json").write_text(json.dumps(found))

from qtool.models.frameworks.ranks import join

if "starts" in sys.argv:
    distributed.init_process_group("gloo")
join()
ranks, device = join()
import torch.distributed.nn  # transformers loads it, and it keeps the default group

total = torch.tensor(ranks.own + 1, device=device)
ranks.add([total])
ranks.keep_largest(total)
ranks.copy_from_leader(total)
found = {
    "sums": ranks.collect(total.item()),
    "groups": distributed.get_pg_count(),
    "in the default group": distributed.group.WORLD._get_sequence_number_for_group(),
}
working = threads()
if "ends" in sys.argv:
    distributed.destroy_process_group()
"""


def torchrun(*words):
    """Run a program in two processes, and return what they wrote to stderr."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    done = subprocess.run(
        [*launcher, *address, *words], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads from /proc")
@pytest.mark.parametrize("caller", ["", "starts", "ends", "starts ends"])
def test_no_thread_that_exchanged_tensors_is_left_when_python_exits(caller, folder):
    """Such a thread can abort the process. The caller may start or end the default group."""
    Path("program.py").write_text(PROGRAM)
    assert "Traceback" not in torchrun("program.py", *caller.split())
    expected = {"sums": [3, 3], "groups": 2, "in the default group": 0, "stopped": True}
    for rank in range(2):
        assert json.loads(Path(f"{rank}.json").read_bytes()) == expected
