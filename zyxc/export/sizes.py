"""An exported model's sizes that vary, as C: their formulas, ranges and guards."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from zyxc.export import text
from zyxc.graph.program import Program
from zyxc.graph.sizes.padding import Digits
from zyxc.graph.sizes.symbols import Derived, Size, Symbol, most, symbols_in

_FUNCTIONS = {"//": "zx_quotient", "min": "zx_least", "max": "zx_most"}


class Sizes:
    """Each Dim is a parameter of the model's functions, in the order that the inputs have them."""

    def __init__(self, program: Program) -> None:
        self._guards = program.guards
        self.names = {symbol: f"size{at}" for at, symbol in enumerate(program.symbols)}

    def formula(self, size: Any) -> str:
        if isinstance(size, Symbol):
            return self.names[size]
        if isinstance(size, Derived):
            return f"{_FUNCTIONS[size.op]}({self.formula(size.left)}, {self.formula(size.right)})"
        if not isinstance(size, Size):
            return str(size)
        terms = (
            " * ".join(map(self.formula, atoms if atoms and times == 1 else (*atoms, times)))
            for atoms, times in size.terms.items()
        )
        return " + ".join(terms).replace("+ -", "- ")

    def layout(self, axes: Sequence[Digits], itemsize: int) -> str:
        """Arguments for `zx_copy`: the live size and the bound of each digit, the last in bytes."""
        digits = [*(digit for axis in axes for digit in axis), itemsize]
        while len(digits) > 1 and not isinstance(digits[-1], Size):
            digits[-2:] = [digits[-2] * digits[-1]]
        pairs = ", ".join(f"{{{self.formula(digit)}, {most(digit)}}}" for digit in digits)
        return f"(const zx_digit[]){{{pairs}}}, {len(digits)}"

    def requirements(self) -> Iterator[tuple[str, str]]:
        """Conditions, each with the arguments for `printf` that say how it failed."""
        for symbol, name in self.names.items():
            rule = f"Dim {symbol} is from {symbol.low} to {symbol.high}"
            yield f"{symbol.low} <= {name} && {name} <= {symbol.high}", self._failure(rule, symbol)
        for size, test, file, line, *_ in self._guards:
            dims = " and ".join(f"Dim {symbol}" for symbol in symbols_in(size))
            rule = f"{PurePath(file).name}:{line} held {dims} to {size} {test} 0"
            yield f"{self.formula(size)} {test} 0", self._failure(rule, size)

    def _failure(self, rule: str, size: Any) -> str:
        names = [self.names[symbol] for symbol in symbols_in(size)]
        message = f"{rule.replace('%', '%%')}, but {', '.join(f'{x} is %lld' for x in names)}"
        return ", ".join([text.string(message), *(f"(long long){name}" for name in names)])
