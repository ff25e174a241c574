"""Print what users install, each package pinned to its lower bound in pyproject.toml."""

import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
requirements = settings["build-system"]["requires"] + settings["project"]["dependencies"]
requirements += settings["project"]["optional-dependencies"]["plot"]
for requirement in requirements:
    assert ">=" in requirement, f"{requirement} has no lower bound"
    print(requirement.replace(">=", "==", 1))
