"""Saved tapes to read, and a way to change one."""

import json
from pathlib import Path

import safetensors.numpy

from zyxc.tensor.tracing import tapefile

# Every release must read these.
SAMPLES = Path(__file__).parent / "samples"


def rewritten(source, path, change):
    """The tape with `change(tape, metadata)` made to it, and a checksum that agrees."""
    with safetensors.safe_open(source, "numpy") as file:
        metadata = file.metadata()
    arrays, tape = tapefile.read(source).arrays, json.loads(metadata["tape"])
    change(tape, metadata)
    text = json.dumps(tape)
    metadata |= {"tape": text, "crc32": tapefile._checksum(text, arrays)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(source), path, metadata)
    return path
