"""The examples run, and the docs say what the code does."""

import inspect
import os
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND, ROOT

import qtool

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_COMMAND = os.environ | {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"}


def example(name, *args, status=0):
    done = subprocess.run(
        ["sh", ROOT / "examples" / name, *args], env=WITH_COMMAND, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())


def test_conversion_pipeline(folder, rng):
    names = ("embed.weight", "attention.weight", "mlp.weight")
    qtool.save(
        "in.safetensors", {name: rng.standard_normal((16, 64), np.float32) for name in names}
    )
    example("convert_model.sh", "in.safetensors", "out.safetensors")
    out = qtool.load_all("out.safetensors")
    assert [out[name].dtype for name in names] == ["float32", "int8", "int4"]
    assert (
        blocks("reference/checkpoints.md", "toml")[0] in (ROOT / "examples/recipe.toml").read_text()
    )


def test_smoke_check(folder, device):
    assert example("smoke_check.sh", device).stdout.count("1 tensor equal") == 4


def test_the_tensors_guide_runs(folder, rng):
    np.save("in.npy", rng.standard_normal((8, 64), np.float32))
    layer = {"dense/kernel": np.ones((4, 8), "f4"), "dense/bias": np.ones(8, "f4")}
    qtool.save("w.h5", layer)
    script = "".join(blocks("tensors.md", "sh"))
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=WITH_COMMAND, check=True)
    assert qtool.load("w8.safetensors:dense/kernel").scale.shape == (8,)


def test_golden_vectors_guide(folder, rng):
    for name, shape in {"x": (4, 32), "w": (8, 32), "bias": (8,)}.items():
        np.save(name, rng.standard_normal(shape, np.float32))
    log = example("golden_layer.sh").stderr
    assert np.load("golden.npy").shape == (4, 8)
    assert log.endswith(blocks("chips.md", "text")[1])
    script = (ROOT / "examples/golden_layer.sh").read_text()
    assert all(block.strip() in script for block in blocks("chips.md", "sh")[-3:])


@pytest.mark.toolchain
def test_the_bug_in_a_verilog_stage_is_named(folder, rng):
    from tflite_models import small_resnet

    Path("m.tflite").write_bytes(small_resnet(rng))
    np.save("in.npy", rng.integers(-128, 128, (1, 8, 8, 3), np.int8))
    arguments = "verilog_stage.sh", "m.tflite", "in.npy", "002_conv_2d"
    assert example(*arguments, "-DFIXED").stdout.startswith("0 of 512 codes differ")
    assert example(*arguments, status=1).stderr == blocks("chips.md", "text")[0]


def test_the_python_page_runs_and_names_all_that_is_exported(folder):
    exec(blocks("reference/python.md", "python")[0], {})
    words = set(re.findall(r"\w+", (ROOT / "docs/reference/python.md").read_text()))
    functions = filter(inspect.isfunction, (getattr(qtool, name) for name in qtool.__all__))
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    attributes = {name for name in dir(qtool.cast([1], "int8")) if not name.startswith("_")}
    assert {*qtool.__all__, *keywords, *attributes} <= words


def test_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]():
        assert path.read_text() == text, "run make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
