"""The file of a saved tape: safetensors, with the graph and the plan as JSON in its metadata."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from zyxc.errors import FormatError
from zyxc.fields import Field
from zyxc.files import saving
from zyxc.graph import encoding
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.memory import copied
from zyxc.graph.node import form
from zyxc.graph.program import Program

VERSION = 2
_VERSION_KEY, _TAPE_KEY, _CHECKSUM_KEY = "zyxc_tape", "tape", "crc32"


class Contents(NamedTuple):
    program: Program  # Its inputs are those of a replay, then the state, then the held tensors.
    output_count: int  # Its further outputs are assigned to tensors that no replay reads.
    arrays: Sequence[Array]  # the state, then the held tensors
    device: str | None  # if the tape was put on one
    disable: Sequence[str]
    records: Sequence[Any]  # the plan, as the JSON objects of tuning records
    may_skip: bool  # as for a `Trace`; since format 2


def write(path: Path, contents: Contents) -> None:
    program, output_count, arrays, device, disable, records, may_skip = contents
    tape = {
        "program": encoding.encoded(program),
        "output_count": output_count,
        "device": device,
        "disable": disable,
        "records": records,
        "may_skip": may_skip,
    }
    text = json.dumps(tape, separators=(",", ":"))
    metadata = {_VERSION_KEY: str(VERSION), _TAPE_KEY: text, _CHECKSUM_KEY: _checksum(text, arrays)}
    named = dict(zip(_names(program), arrays, strict=True))
    try:
        with saving(path) as temporary:
            safetensors.numpy.save_file(named, temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"could not save the tape as {path}: {error}") from None


def read(path: Path) -> Contents:
    """The records come back as `Field`s. A FormatError leaves it to the caller to name the file."""
    with path.open("rb") as raw:
        start = raw.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer; run `git lfs pull`")
    if start[8:9] != b"{":
        raise FormatError(f"it starts with {start[:12]!r}, so FrozenTape.save did not write it")
    try:
        file: Any = safetensors.safe_open(path, "numpy")
        metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise _damaged(f"it is truncated or damaged ({error})") from None
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise FormatError("it holds tensors but no tape; read it with zyxc.load_weights")
    if version not in map(str, range(1, VERSION + 1)):
        raise FormatError(
            f"it is a tape of format {version[:20]!r}, but this zyxc reads formats up to "
            f"{VERSION}; upgrade zyxc"
        )
    try:
        return _contents(
            file, int(version), metadata.get(_TAPE_KEY, ""), metadata.get(_CHECKSUM_KEY)
        )
    except (FormatError, safetensors.SafetensorError) as error:
        raise _damaged(f"it is damaged: {error}") from None


def _contents(file: Any, version: int, text: str, checksum: str | None) -> Contents:
    tape = Field.parse(text)
    program = encoding.decoded(tape["program"])
    _require_roles(program)
    arrays = list(_arrays(file, program))
    if checksum != _checksum(text, arrays):
        raise FormatError("its checksum does not match")
    may_skip = version >= 2 and tape["may_skip"].boolean()
    output_count = tape["output_count"].integer(int(may_skip), len(program.outputs))
    if may_skip:
        flag = program.instructions[program.outputs[output_count - 1]]
        tape["may_skip"].require((flag.shape, flag.dtype) == ((), DType.Bool), "false")
    return Contents(
        program,
        output_count,
        arrays,
        None if tape["device"].is_null else tape["device"].text(),
        [name.text() for name in tape["disable"]],
        list(tape["records"]),
        may_skip,
    )


def _names(program: Program) -> list[str]:
    state, held = range(len(program.updates)), range(len(program.steady))
    return [*(f"state.{at}" for at in state), *(f"held.{at}" for at in held)]


def _require_roles(program: Program) -> None:
    slots = [*sorted(slot for slot, _ in program.updates), *program.steady]
    if slots != list(range(program.input_count - len(slots), program.input_count)):
        raise FormatError("its program's inputs do not end in the state and then the held tensors")


def _arrays(file: Any, program: Program) -> Iterable[Array]:
    names = _names(program)
    for name, wanted in zip(names, program.inputs[program.input_count - len(names) :], strict=True):
        stored, dtype = file.get_slice(name), wanted.dtype
        if (tuple(stored.get_shape()), stored.get_dtype()) != (wanted.shape, dtype.name.upper()):
            raise FormatError(f"the tensor {name} is not {form(wanted.shape, dtype)}")
        element = dtype.numpy  # Only after this does NumPy know BF16 by name.
        array = file.get_tensor(name).view(element)
        if dtype is DType.Bool and array.view(np.uint8).max(initial=0) > 1:
            raise FormatError(f"the tensor {name} holds bytes that are neither true nor false")
        yield copied(array, dtype)


def _checksum(text: str, arrays: Iterable[Array]) -> str:
    running = zlib.crc32(text.encode())
    for array in arrays:
        running = zlib.crc32(array.reshape(-1).view(np.uint8).data, running)
    return f"{running:08x}"


def _damaged(what: str) -> FormatError:
    return FormatError(f"{what}; save or download it again")
