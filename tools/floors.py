"""Print the oldest release that pyproject.toml allows of each library, as requirements for pip."""

import re
import tomllib
from pathlib import Path

# Those that `make floors` has tests for.
EXTRAS = ["farm", "mpi", "onnx", "opencl", "wgpu"]

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
optional = [each for extra in EXTRAS for each in project["optional-dependencies"][extra]]
for requirement in project["dependencies"] + optional:
    if ">=" in requirement:
        print(re.sub(r">=([\d.]+)[^;]*", r"==\1", requirement))
