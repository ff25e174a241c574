"""What runs report, and inspect, compare and devices."""

import io
import json
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND

import qtool
from qtool.report import terminal


@pytest.fixture(autouse=True)
def model(folder, rng):
    arrays = {name: rng.standard_normal((8, 64), np.float32) for name in ("good", "spiky", "zero")}
    arrays["spiky"] *= np.where(np.arange(512).reshape(8, 64) == 9, 10, 1).astype(np.float32)
    arrays["zero"] *= 0
    qtool.save("m.safetensors", arrays)
    np.save("x.npy", np.float32([-9, 0, 1, 2, 500]))
    return arrays


def test_json_keys(report, device):
    found = report("quantize x.npy --scale 0.5 --offset 1 -d", device)
    assert (found["op"], found["device"], found["output"]) == (
        "quantize",
        device,
        "x.quantized.npy",
    )
    assert list(found["seconds"]) == [
        "setup",
        "read",
        "upload",
        "compute",
        "download",
        "write",
        "total",
    ]
    assert found["seconds"]["compute"] > 0 and found["device_name"]
    (tensor,) = found["tensors"]
    want = {
        "name": "data",
        "shape": [5],
        "from": "float32",
        "to": "uint8",
        "scale": 0.5,
        "offset": 1,
        "saturated": 2,
    }
    assert want.items() <= tensor.items() and "sqnr_db" not in tensor
    assert found["warnings"] == ["over 1% of the values were clamped to the range of uint8"]


def test_the_worst_comes_first(report, model):
    found = report("quantize m.safetensors --dtype int4 --axis 0 -o q.safetensors")
    assert [tensor["name"] for tensor in found["tensors"]] == ["spiky", "good", "zero"]
    spiky, _, zero = found["tensors"]
    q = qtool.load("q.safetensors:spiky")
    assert spiky["scale"] == {"shape": [8], "min": q.scale.min(), "max": q.scale.max()}
    assert spiky["max_error"] == np.abs(np.asarray(qtool.dequantize(q)) - model["spiky"]).max()
    assert (spiky["bytes_before"], spiky["bytes_after"], zero["sqnr_db"]) == (
        2048,
        256 + 32 + 1,
        None,
    )


def test_min_sqnr_names_the_tensors_and_keeps_no_output(run, report):
    low, high, _ = (t["sqnr_db"] for t in report("quantize m.safetensors -o /dev/null")["tensors"])
    text = run(f"quantize m.safetensors --min-sqnr {(low + high) / 2} -q", status=1).stderr
    assert "'spiky': SQNR" in text and "good" not in text
    assert not Path("m.quantized.safetensors").exists()
    run(f"quantize m.safetensors --min-sqnr {low - 0.1}")


def test_quiet_report_and_dry_run(run):
    assert run("cast x.npy --dtype f16 -q").output == ""
    assert run("cast x.npy --dtype f16 --report r.json -q").output == ""
    assert json.loads(Path("r.json").read_text())["op"] == "cast"
    assert (
        "would write out.npy: 20 B -> 40 B"
        in run("cast x.npy --dtype f64 --dry-run -o out.npy").stderr
    )
    assert not Path("out.npy").exists()


def test_long_lists_are_cut(run):
    qtool.save("many.npz", {f"t{i}": np.float32([i, 1.3]) for i in range(100)})
    text = run("quantize many.npz").stderr
    assert len(text.splitlines()) < 20 and "100 tensors (the worst 12 above)" in text


def test_names_are_text_on_a_terminal():
    name = "[bold red]a%s\x1b[2J[/x]"
    qtool.save("odd.safetensors", {name: np.ones(3, np.float32), "b": np.ones(3, np.float32)})
    leader, follower = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    subprocess.run([COMMAND, "quantize", "odd.safetensors"], stderr=follower, env=env, check=True)
    text = os.read(leader, 1 << 16).decode()
    os.close(leader), os.close(follower)
    assert "─" in text and "[bold red]a%s\\x1b[2J[/x]" in text and "\x1b[2J" not in text


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_a_bar_on_a_terminal(is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(terminal, "PROGRESS_DELAY", -1)
    with terminal.progress(10, "cast", quiet=False) as advance:
        advance(2), advance(3)
    assert ("50%" in screen.getvalue()) == is_terminal


def test_inspect(report, run):
    np.save("odd.npy", np.float32([np.nan, -np.inf, -8, 0, 0.5, 8]))
    (tensor,) = report("inspect odd.npy")["tensors"]
    assert [tensor[key] for key in ("min", "max", "nans", "infinities")] == [-8, 8, 1, 1]
    assert tensor["histogram"]["counts"] == [1, *[0] * 7, 2, *[0] * 6, 1]
    run("quantize m.safetensors --dtype nvfp4 -o q.npz")
    (tensor,) = report("inspect q.npz:good")["tensors"]
    assert (tensor["dtype"], tensor["max"], tensor["scale"]["shape"]) == ("nvfp4", 6, [8, 4])
    assert "3 tensors" in run("inspect q.npz").stdout


@pytest.mark.parametrize(
    "a, b, options, differing, largest",
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], "", 0, 0),
        ([1, 2.0, 3], [1, 2.5, 4], "", 2, 1),
        ([1, 2.0, 3], [1, 2.5, 4], "--atol 0.5", 1, 1),
        ([1, 2.0, 3], [1, 2.5, 4], "--atol 1", 0, 1),
        ([1.0], [np.nan], "--atol 9", 1, "inf"),
        ([2**62], [2**62 + 1], "", 1, 1),
        ([2.0**62], [2**62 + 1], "", 1, 1),
        (np.uint8([0]), np.uint8([255]), "", 1, 255),
    ],
)
def test_compare(a, b, options, differing, largest, report):
    np.save("a.npy", a), np.save("b.npy", b)
    (tensor,) = report("compare a.npy b.npy", options, status=int(differing > 0))["tensors"]
    assert (tensor["differing"], tensor["max_difference"]) == (differing, largest)


def test_compare_dequantizes_and_plots(run, report):
    measured = report("quantize m.safetensors --dtype mxfp4 -o q.h5")["tensors"][0]
    worst = report("compare q.h5 m.safetensors --min-sqnr 10 --plot p.png")["tensors"][0]
    assert (worst["name"], round(worst["sqnr_db"] - measured["sqnr_db"], 2)) == (
        measured["name"],
        0,
    )
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    run("compare m.safetensors q.h5 --min-sqnr 30", status=1)


def test_compare_holds_parameters_shapes_and_names(run):
    for name, scale in (("a.npy", 1), ("b.npy", 2)):
        qtool.save(name, qtool.quantize([0.0], scale=scale))
    assert "the scale differs" in run("compare a.npy b.npy", status=1).stdout
    assert "shapes [1] and [5]" in run("compare a.npy x.npy", status=1).stdout
    assert "only in m.safetensors" in run("compare m.safetensors a.npy", status=1).stdout


def test_devices(report, run, device):
    found = next(row for row in report("devices")["devices"] if row["name"] == device)
    assert found["available"] and "nvfp4" in found["types"]["quantize"]
    assert found["description"] in run("devices").stdout
