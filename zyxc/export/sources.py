"""The C files of an exported model: its tables, from an executable, set into the templates."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from zyxc.backends.c.binaries import prelude
from zyxc.backends.executable import Code, Executable, Form, Step
from zyxc.backends.joining import joined
from zyxc.export import text, weights
from zyxc.export.processor import Processor
from zyxc.graph.node import form
from zyxc.graph.ops import Failure


@dataclass(frozen=True)
class Model:
    name: str  # a C identifier
    origin: str  # any text
    labels: Sequence[str]  # any text for each input and then each output, or none at all
    digest: str  # of the program, which ties a weights file to the code
    executable: Executable
    input_count: int  # The executable's further inputs are in the weights file.
    output_count: int  # Its further outputs go nowhere.
    has_state: bool
    lanes: int
    processor: Processor


class _Argument(NamedTuple):
    """An input or an output of the model's `run`."""

    name: str
    buffer: int
    form: Form
    is_input: bool

    @property
    def declaration(self) -> str:
        return f"{'const ' * self.is_input}{text.element_type(self.form.dtype)} *{self.name}"

    @property
    def description(self) -> str:
        return form(*self.form)

    @property
    def size(self) -> int:
        return math.prod(self.form.shape)


def sources(model: Model) -> dict[str, str]:
    """The text of each file, by its name."""
    name, codes = model.name, model.executable.codes
    symbols = {code: f"{name}_kernel_{number}" for number, code in enumerate(codes)}
    pool = (resources.files("zyxc.backends.c") / "pool.c").read_text()
    arguments = _arguments(model)
    parameters = [f"{name}_instance *instance", *(each.declaration for each in arguments)]
    values = {
        **vars(model),
        **_tables(model, symbols),
        "arguments": arguments,
        "parameters": ", ".join(parameters),
        "threads": max((code.threads for code in codes), default=1),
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
    kernels = prelude(model.lanes) + joined(generated)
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


def _arguments(model: Model) -> list[_Argument]:
    counts = {"input": model.input_count, "output": model.output_count}
    return [
        _Argument(f"{place.kind}{place.at}", buffer, place.form, place.kind == "input")
        for buffer, place in enumerate(model.executable.places)
        if place.at < counts.get(place.kind, 0)
    ]


def _tables(model: Model, symbols: dict[Code, str]) -> dict[str, Any]:
    executable = model.executable
    setup = [step for group in executable.setups for step in group.steps]
    steps = [*setup, *executable.steps]
    starts = itertools.accumulate((len(step.buffers) for step in steps), initial=0)
    return {
        **_memory(model),
        "symbols": list(symbols.values()),
        "operands": [
            list(itertools.zip_longest(step.buffers, step.offsets, fillvalue=0)) for step in steps
        ],
        "steps": [_row(step, at, symbols) for step, at in zip(steps, starts, strict=False)],
        "setup_count": len(setup),
        "failures": {
            number: _failure(step.action, step, executable)
            for number, step in enumerate(steps)
            if isinstance(step.action, Failure)
        },
    }


def _memory(model: Model) -> dict[str, Any]:
    """One block holds the weights, the outputs that nobody gets, the arena, and then scratch."""
    executable = model.executable
    places = executable.places

    def buffers(kind: str, first: int = 0) -> list[int]:
        return [at for at, place in enumerate(places) if place.kind == kind and place.at >= first]

    stored, dropped = buffers("input", model.input_count), buffers("output", model.output_count)
    sizes = [places[buffer].form.nbytes for buffer in stored + dropped]
    *starts, arena = weights.offsets(sizes)
    offsets = dict(zip(stored + dropped, starts, strict=True))
    offsets |= {buffer: arena + places[buffer].at for buffer in buffers("arena")}
    stride, scratch_bytes = executable.scratch_bytes
    return {
        "offsets": [offsets.get(buffer, 0) for buffer in range(len(places))],
        "weight_bytes": weights.offsets(sizes[: len(stored)])[-1],
        "scratch_at": arena + executable.arena_bytes,
        "scratch_stride": stride,
        "memory_bytes": arena + executable.arena_bytes + scratch_bytes,
    }


def _row(step: Step, first_operand: int, symbols: dict[Code, str]) -> str:
    code, call = step.action, "0, 1, 0"
    if isinstance(code, Code):
        call = f"{symbols[code]}, {code.threads}, {int(code.support is None)}"
    return f"{{{call}, {len(step.buffers)}, zx_operands + {first_operand}}}"


def _failure(failure: Failure, step: Step, executable: Executable) -> str:
    status = "ZYXC_ERROR_INDEX" if failure.error == IndexError.__name__ else "ZYXC_ERROR_VALUE"
    details = [(executable.places[at].form.dtype, f"addresses[{at}]") for at in step.buffers[1:]]
    return f"{status}, {text.formatting(failure.message, details)}"
