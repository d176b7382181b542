"""Runs a command for which the emulator is the CUDA device."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda.emulator import environment

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="zyxc-") as folder:
        variables = os.environ | environment(Path(folder)) | {"ZYXC_CACHE": f"{folder}/cache"}
        sys.exit(subprocess.run(sys.argv[1:], env=variables, check=False).returncode)
