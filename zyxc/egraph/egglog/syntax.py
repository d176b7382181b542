"""Reading and writing egglog's s-expressions, without egglog."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from zyxc.errors import FormatError

# A string literal is an atom that keeps its quotes.
Expression: TypeAlias = "str | tuple[Expression, ...]"
Group: TypeAlias = tuple[Expression, ...]

_TOKEN = re.compile(r'\n|;[^\n]*|[()]|"(?:[^"\\\n]|\\.)*"|"|[^\s()";]+')
_DEEPEST = 100


def read(text: str, origin: str) -> Iterator[tuple[int, Group]]:
    """Each top-level command, with the line that it starts on."""
    line = start = 1
    opened: list[list[Expression]] = []
    for token in _TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token.startswith(";"):
            continue
        elif token == '"':
            raise located(origin, line, "a string is not closed; add the missing quote")
        elif token == "(":
            start = start if opened else line
            opened.append([])
            if len(opened) > _DEEPEST:
                raise located(origin, line, f"terms nest over {_DEEPEST} deep; name parts with let")
        elif not opened:
            raise located(origin, line, f"{token!r} is outside any command; check the parentheses")
        elif token != ")":
            opened[-1].append(token)
        elif len(opened) == 1:
            yield start, tuple(opened.pop())
        else:
            group = tuple(opened.pop())
            opened[-1].append(group)
    if opened:
        raise located(origin, start, "this command is never closed; add the missing ')'")


def write(expression: Expression) -> str:
    if isinstance(expression, str):
        return expression
    return f"({' '.join(map(write, expression))})"


def quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def located(origin: str, line: int, problem: str) -> FormatError:
    return FormatError(f"{origin}, line {line}: {problem}")
