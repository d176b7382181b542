"""A program and the way to plan it, as plain data that Hypothesis draws and shrinks."""

from typing import NamedTuple


class Case(NamedTuple):
    """Whatever the numbers are, it is a valid program. Smaller ones give a simpler program."""

    start: bytes  # the choices for the first tensor
    steps: tuple[tuple[str, bytes], ...]  # each op's name, and its choices
    is_large: bool = False  # has sizes that fill blocks of tiles
    plan: int = 0  # seeds the extraction and the schedules; 0 leaves them to the cost model
    values: int = 0  # seeds the inputs
    precision: str | None = None
    disable: tuple[str, ...] = ()
    threads: int = 1
    flags: str = ""  # for the C compiler


class Choices:
    """Each choice uses up a byte. Zero, which is what shrinking leaves, takes the first option."""

    def __init__(self, source):
        self.refill(source)

    def refill(self, source):
        self._bytes = iter(source)

    def below(self, count):
        return next(self._bytes, 0) * count // 256

    def among(self, *options):
        return options[self.below(len(options))]

    def one_in(self, count):
        return self.below(count) == count - 1

    def order(self, items):
        left = list(items)
        return [left.pop(self.below(len(left))) for _ in range(len(left))]
