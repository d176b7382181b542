"""The C files of an exported model: its tables, from an executable, set into the templates."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from zyxc.backends.c.binaries import prelude
from zyxc.backends.c.runtime.step_table import step_rows
from zyxc.backends.executable import Code, Executable, Step, join_sources
from zyxc.export import text, weights
from zyxc.export.processor import Processor
from zyxc.export.sizes import Sizes
from zyxc.graph.node import TensorType
from zyxc.graph.ops import Failure
from zyxc.graph.program import Program
from zyxc.graph.sizes.padding import PaddedProgram
from zyxc.graph.sizes.symbols import symbols_in


@dataclass(frozen=True)
class Model:
    name: str  # a C identifier
    origin: str  # any text
    labels: Sequence[str]  # any text for each input and then each output, or none at all
    program: Program  # Its digest ties a weights file to the code.
    padded: PaddedProgram | None  # what the executable computes, if sizes vary
    executable: Executable
    input_count: int  # The program's further inputs are in the weights file.
    output_count: int  # Its further outputs go nowhere.
    has_state: bool
    lanes: int
    processor: Processor


class _Argument(NamedTuple):
    """An input or an output of the model's `run`."""

    name: str
    buffer: int
    type: TensorType  # at the largest sizes
    is_input: bool
    description: str
    elements: str  # a formula for their count
    layout: str | None  # if its sizes vary, for the copy to or from the instance's own buffer

    @property
    def declaration(self) -> str:
        return f"{'const ' * self.is_input}{text.element_type(self.type.dtype)} *{self.name}"

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)


def sources(model: Model) -> dict[str, str]:
    """The text of each file, by its name."""
    name, codes = model.name, model.executable.codes
    symbols = {code: f"{name}_kernel_{number}" for number, code in enumerate(codes)}
    pool = (resources.files("zyxc.backends.c.runtime") / "pool.c").read_text()
    sizes = Sizes(model.program)
    arguments, dims = _arguments(model, sizes), [f"int64_t {x}" for x in sizes.names.values()]
    parameters = [f"{name}_instance *instance", *dims, *(each.declaration for each in arguments)]
    values = {
        **vars(model),
        **_tables(model, symbols),
        **_memory(model, arguments),
        "digest": model.program.digest,
        "sizes": sizes,
        "size_parameters": ", ".join(dims),
        "size_inputs": _size_inputs(model, sizes),
        "arguments": arguments,
        "parameters": ", ".join(parameters),
        "threads": model.executable.threads,
        "pool": pool,
        "pool_name": f"zyxc_pool_{hashlib.sha256(pool.encode()).hexdigest()[:8]}",
        "weights": weights,
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("zyxc.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["string"] = text.string

    def filled(template: str, **more: Any) -> str:
        return environment.get_template(template).render(values, **more)

    generated = {symbol: code for code, symbol in symbols.items() if code.support is not None}
    kernels = prelude(model.lanes) + join_sources(generated)
    files = {
        f"{name}.h": filled("model.h"),
        f"{name}.c": filled("model.c"),
        f"{name}-main.c": filled("main.c"),
        f"{name}-kernels.c": filled("kernels.c", code=kernels, is_custom=False),
    }
    # A user's code may define any name, so each piece gets a file of its own.
    for number, code in enumerate(code for code in codes if code.support is None):
        renamed = f"#define {code.symbol} {symbols[code]}\n{code.source}"
        files[f"{name}-custom-{number}.c"] = filled("kernels.c", code=renamed, is_custom=True)
    return files


def _arguments(model: Model, sizes: Sizes) -> list[_Argument]:
    program, padded, found = model.program, model.padded, []
    counts = {"input": model.input_count, "output": model.output_count}
    for buffer, (kind, at, bounded) in enumerate(model.executable.places):
        if at < counts.get(kind, 0):
            is_input, layout = kind == "input", None
            _, _, shape, dtype, _ = program.instructions[at if is_input else program.outputs[at]]
            if padded and symbols_in(shape):
                axes = (padded.inputs if is_input else padded.outputs)[at]
                layout = sizes.layout(axes, dtype.itemsize)
            described = f"{dtype}[{', '.join(map(sizes.formula, shape))}]"
            count = sizes.formula(math.prod(shape))
            found.append(
                _Argument(f"{kind}{at}", buffer, bounded, is_input, described, count, layout)
            )
    return found


def _size_inputs(model: Model, sizes: Sizes) -> list[tuple[int, str, str]]:
    """The buffer, type and value of each input that follows the program's own."""
    first = model.program.input_count
    return [
        (buffer, text.element_type(scalar.dtype), sizes.formula(model.padded.sizes[at - first]))
        for buffer, (kind, at, scalar) in enumerate(model.executable.places)
        if model.padded and kind == "input" and at >= first
    ]


def _tables(model: Model, symbols: dict[Code, str]) -> dict[str, Any]:
    executable = model.executable
    prepack = [step for group in executable.prepacks for step in group.steps]
    steps = [*prepack, *executable.steps]
    *starts, _ = itertools.accumulate((len(step.buffers) for step in steps), initial=0)
    rows = step_rows(executable, symbols, [f"zx_operands + {start}" for start in starts])
    return {
        "symbols": list(symbols.values()),
        "operands": [
            list(itertools.zip_longest(step.buffers, step.offsets, fillvalue=0)) for step in steps
        ],
        "steps": [f"{{{', '.join(map(str, row))}}}" for row in rows],
        "prepack_count": len(prepack),
        "failures": {
            number: _failure(step.action, step, executable)
            for number, step in enumerate(steps)
            if isinstance(step.action, Failure)
        },
    }


def _memory(model: Model, arguments: Sequence[_Argument]) -> dict[str, Any]:
    """One block holds the weights, the arrays that the caller does not, the arena, and scratch."""
    executable = model.executable
    places = executable.places

    def buffers(kind: str, first: int = 0) -> list[int]:
        return [at for at, place in enumerate(places) if place.kind == kind and place.at >= first]

    own = [*buffers("input", model.program.input_count), *buffers("output", model.output_count)]
    stored = [buffer for buffer in buffers("input", model.input_count) if buffer not in own]
    own += (argument.buffer for argument in arguments if argument.layout)
    sizes = [places[buffer].type.nbytes for buffer in stored + own]
    *starts, arena = weights.offsets(sizes)
    offsets = dict(zip(stored + own, starts, strict=True))
    offsets |= {buffer: arena + places[buffer].at for buffer in buffers("arena")}
    stride, scratch_bytes = executable.scratch_bytes
    return {
        "offsets": [offsets.get(buffer, 0) for buffer in range(len(places))],
        "weight_bytes": weights.offsets(sizes[: len(stored)])[-1],
        "scratch_at": arena + executable.arena_bytes,
        "scratch_stride": stride,
        "memory_bytes": arena + executable.arena_bytes + scratch_bytes,
    }


def _failure(failure: Failure, step: Step, executable: Executable) -> str:
    status = "ZYXC_ERROR_INDEX" if failure.error == IndexError.__name__ else "ZYXC_ERROR_VALUE"
    details = [(executable.places[at].type.dtype, f"addresses[{at}]") for at in step.buffers[1:]]
    return f"{status}, {text.formatting(failure.message, details)}"
