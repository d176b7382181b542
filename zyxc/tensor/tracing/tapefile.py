"""The file of a saved tape: safetensors, with the graph and the plan as JSON in its metadata."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from msgspec import Struct, structs

from zyxc.errors import FormatError
from zyxc.files import saving
from zyxc.graph.dtypes import Array, DType
from zyxc.graph.host.memory import copied
from zyxc.graph.node import type_text
from zyxc.graph.program import Program
from zyxc.graph.saved import encoding
from zyxc.graph.sizes.symbols import value_of
from zyxc.serialization import Count, Text, convert, dumps, loads
from zyxc.settings import MATH_MODES

VERSION = 3
_VERSION_KEY, _TAPE_KEY, _CHECKSUM_KEY = "zyxc_tape", "tape", "crc32"
_FORMAT_2_IMPLIES = {"math": "strict", "precision": None, "assumes_one_rank": False}
_Math: Any = Literal[*MATH_MODES]
_Precision: Any = Literal["BF16", "F16"]


class _Description(Struct, kw_only=True):
    output_count: Count  # The program's further outputs go to tensors that no replay reads.
    device: Text | None  # if the tape was put on one
    disable: list[Text]
    records: list[Any]  # the plan, as the JSON objects of tuning records
    may_skip: bool  # as for a `Trace`
    math: _Math
    precision: _Precision | None  # that the program's products were rounded to
    assumes_one_rank: bool  # as for a `Trace`
    memory: Count | None = None  # the budget that it was frozen with


class _Tape(_Description):
    program: encoding.SavedProgram


class Contents(_Description):
    program: Program  # Its inputs are those of a replay, then the state, then the held tensors.
    arrays: Sequence[Array]  # the state, then the held tensors


def write(path: Path, contents: Contents) -> None:
    program, arrays = contents.program, contents.arrays
    tape = structs.asdict(contents) | {"program": encoding.encoded(program)}
    del tape["arrays"]
    text = dumps(tape)
    metadata = {_VERSION_KEY: str(VERSION), _TAPE_KEY: text, _CHECKSUM_KEY: _checksum(text, arrays)}
    named = dict(zip(_names(program), arrays, strict=True))
    try:
        with saving(path) as temporary:
            safetensors.numpy.save_file(named, temporary, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"could not save the tape as {path}: {error}") from None


def read(path: Path) -> Contents:
    """The records are not yet checked. A FormatError leaves it to the caller to name the file."""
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
    if version == "1":
        raise FormatError("it is a tape of format 1; load it and save it again with zyxc 0.1.0")
    if version not in map(str, range(2, VERSION + 1)):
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
    data = loads(text, dict[str, Any])
    tape = convert(data | _FORMAT_2_IMPLIES if version == 2 else data, _Tape)
    program = encoding.decoded(tape.program)
    _require_input_order(program)
    arrays = list(_arrays(file, program))
    if checksum != _checksum(text, arrays):
        raise FormatError("its checksum does not match")
    if not tape.may_skip <= tape.output_count <= len(program.outputs):
        raise FormatError(f"output_count must be from {tape.may_skip:d} to {len(program.outputs)}")
    if tape.may_skip:
        flag = program.instructions[program.outputs[tape.output_count - 1]]
        if (flag.shape, flag.dtype) != ((), DType.Bool):
            raise FormatError("may_skip is true, but the last output is not a Bool scalar")
    fields: dict[str, Any] = structs.asdict(tape) | {"program": program, "arrays": arrays}
    return Contents(**fields)


def _names(program: Program) -> list[str]:
    state, held = range(len(program.updates)), range(len(program.invariant))
    return [*(f"state.{at}" for at in state), *(f"held.{at}" for at in held)]


def _require_input_order(program: Program) -> None:
    slots = [*sorted(slot for slot, _ in program.updates), *program.invariant]
    if slots != list(range(program.input_count - len(slots), program.input_count)):
        raise FormatError("its program's inputs do not end in the state and then the held tensors")


def _arrays(file: Any, program: Program) -> Iterable[Array]:
    names = _names(program)
    for name, wanted in zip(names, program.inputs[program.input_count - len(names) :], strict=True):
        stored, dtype = file.get_slice(name), wanted.dtype
        shape = tuple(map(value_of, wanted.shape))
        if (tuple(stored.get_shape()), stored.get_dtype()) != (shape, dtype.name.upper()):
            raise FormatError(f"the tensor {name} is not {type_text(shape, dtype)}")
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
