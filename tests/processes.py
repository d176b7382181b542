"""Running a script in a new interpreter, for what only a fresh process can show."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

_PATIENCE_SECONDS = 300


def start(script, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | variables,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def result_of(process):
    """The JSON that the script printed."""
    try:
        output, errors = process.communicate(timeout=_PATIENCE_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output)


def run(script, **variables):
    return result_of(start(script, **variables))
