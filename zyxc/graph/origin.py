"""Where in the user's source an operation came from."""

from typing import NamedTuple


class Origin(NamedTuple):
    file: str
    line: int
    function: str
    text: str  # of the line, as it was when it was traced
    start: int  # the characters of `text` that made the operation
    end: int
    is_gradient: bool = False  # The operation is part of the gradient of what the line made.
