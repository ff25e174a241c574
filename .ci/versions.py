"""Print the version of each installed package, as constraints for pip. `make lock` runs this."""

from importlib import metadata

# Where a package is installed twice, the later place on the path wins, which is the environment.
versions = {package.name.lower(): package.version for package in metadata.distributions()}
print("# Written by `make lock`.")
for name in sorted(versions.keys() - {"pip", "qtool", "setuptools"}):
    print(f"{name}=={versions[name].partition('+')[0]}")
