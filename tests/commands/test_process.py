"""The command under a shell's and a container's limits."""

import json
import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND
from file_helpers import floats, same
from safetensors.numpy import load_file, save_file

from qtool.run import workers

FULL = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def shell(line):
    np.save("x.npy", floats(4))
    return subprocess.run(["bash", "-c", f"'{COMMAND}' {line}"], capture_output=True, text=True)


@pytest.mark.parametrize("redirection", [">&-", pytest.param(">/dev/full", marks=FULL)])
@pytest.mark.parametrize(
    "line", ["--version", "cast --help", "compare x.npy x.npy --json", "quantize x.npy -o -"]
)
def test_standard_output_that_takes_nothing(folder, line, redirection):
    done = shell(f"{line} {redirection}")
    assert done.returncode == 2 and done.stderr.startswith("error: standard output: ")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("redirection", [">&-", pytest.param(">/dev/full", marks=FULL)])
def test_a_run_whose_json_has_nowhere_to_go_writes_nothing(folder, redirection):
    assert shell(f"quantize x.npy --json {redirection}").returncode == 2
    assert os.listdir() == ["x.npy"]


def test_json_that_is_cut_short_says_that_the_output_was_kept(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

    np.save("x.npy", floats(4))
    with open("report.json", "w") as file:
        command = [COMMAND, "cast", "x.npy", "--dtype", "f64", "--json"]
        done = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, preexec_fn=limit)
    assert done.returncode == 2 and b"x.cast.npy was written all the same" in done.stderr
    same(np.load("x.cast.npy"), floats(4).astype("f8"))


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", pytest.param("2>/dev/full", marks=FULL)])
def test_streams_that_a_run_does_not_need_leave_its_status_alone(folder, redirection):
    assert shell(f"cast x.npy --dtype f64 {redirection}").returncode == 0
    same(np.load("x.cast.npy"), floats(4).astype("f8"))
    assert shell(f"cast --no-such-option {redirection}").returncode == 2


def test_closed_standard_input(folder):
    done = shell("compare x.npy - <&-")
    assert done.returncode == 2 and done.stderr.startswith("error: standard input: ")


def test_help_for_a_reader_that_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([COMMAND, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("inspect gone.npy --json", 2, "gone.npy: No such file"),
        ("quantize gone.npy --report -", 2, "gone.npy"),
        ("quantize gone.npy --report=-", 2, "gone.npy"),
        ("quantize x.npy --axis one --json", 2, "--axis"),
        ("quantize --json", 2, "Missing argument"),
        ("quantize x.npy y.npy --json", 2, "Name the output with -o"),
        ("quantise x.npy --json", 2, "quantise"),
        ("--json quantize x.npy", 2, "--json"),
        ("quantize x.npy --shape a --json", 2, "--shape"),
    ],
)
def test_a_failed_run_prints_json(run, line, status, words):
    result = run(line, status=status)
    assert list(json.loads(result.stdout)) == ["error"]
    assert words in json.loads(result.stdout)["error"] and words in result.stderr
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1


@pytest.mark.parametrize("line", ["inspect gone.npy", "inspect -- --json"])
def test_no_json_unless_it_is_asked_for(run, line):
    assert run(line, status=2).stdout == ""


def test_more_shards_than_descriptors(qtool_command):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    os.mkdir("m")
    names = [f"model-{i:05}-of-00300.safetensors" for i in range(1, 301)]
    for i, name in enumerate(names):
        save_file({f"w{i}": floats(4, seed=i)}, f"m/{name}")
    qtool_command("cast", "m", "--dtype", "f64", "-o", "out", preexec_fn=limit)
    for i, name in enumerate(names):
        same(load_file(f"out/{name}")[f"w{i}"], floats(4, seed=i).astype("f8"))
    qtool_command("compare", "m", "out", preexec_fn=limit)


V1 = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "400000 100000", "c/cpu.max": "1 1"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_cpu_quota(report, folder, monkeypatch, groups, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(workers, "ROOT", str(folder))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    np.save("x.npy", floats(4))
    assert report("quantize x.npy -d cpu-vectorised")["threads"] == cpus
