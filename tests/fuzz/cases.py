"""A program and the way to plan it, as plain data that Hypothesis draws and shrinks."""

from typing import NamedTuple


class Case(NamedTuple):
    """Whatever the numbers are, it is a valid program. Smaller ones give a simpler program."""

    start: bytes  # the choices for the first tensor
    steps: tuple[tuple, ...]  # each op's name, its choices, and the steps of each of its bodies
    is_large: bool = False  # has sizes that fill blocks of tiles
    plan: int = 0  # seeds the extraction and the schedules; 0 leaves them to the cost model
    values: int = 0  # seeds the inputs
    precision: str | None = None
    math: str = "strict"
    disable: tuple[str, ...] = ()
    smallest_block: int = 0  # of a repeated block that is outlined; 0 leaves it to the planner
    tile_rows: int = 0  # the fewest in a block, with tiling at any size; 0 leaves it to the rule
    memory: float | None = None  # a budget, as a share of the peak without one
    threads: int = 1
    flags: str = ""  # for the C compiler
    bounds: bytes = b""  # the choices for the symbols, if sizes vary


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
