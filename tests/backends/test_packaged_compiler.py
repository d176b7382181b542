"""With no compiler on the machine, the one in the `cc` extra builds the kernels."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from tests.availability import unavailable

SCRIPT = """
import zyxc
x = zyxc.Tensor.ones(64, 64).realize()
with zyxc.Tape(x) as tape:
    step = tape.freeze([(x @ x).softmax(-1).sum()])
print(step.plan.device, step.replay([x])[0].item())
"""


def test_a_freeze_compiles_with_ziglang(tmp_path, empty_cache):
    if not importlib.util.find_spec("ziglang"):
        unavailable("needs ziglang")
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"PATH": str(tmp_path), "CC": "", "PYTHONPATH": root}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["c", "64.0"]
