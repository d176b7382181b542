"""Bytecode analysis: the globals, attributes and closure cells that code uses, and how."""

from __future__ import annotations

import dis
import enum
import functools
from collections.abc import Hashable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias


class Extent(enum.Enum):
    WHOLE = enum.auto()
    SIZE = enum.auto()  # only len(x), x.shape and the like


class Item(NamedTuple):
    """Only `x[key]`, for a literal key."""

    key: Hashable


Use: TypeAlias = Extent | Item


class Names(NamedTuple):
    globals: set[tuple[str, Use]]
    attributes: set[tuple[str, Use]]
    cells: set[tuple[str, Use]]
    imports: set[tuple[str, int]]  # a module, and the level of a relative import
    is_reflective: bool  # It may reach attributes whose names it computes.


_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_LOAD_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_ATTRIBUTE = {*_LOAD_ATTRIBUTE, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_LOAD_VARIABLE = {"LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST"}
_IGNORED = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL"}
_SIZES = {"shape", "ndim", "size", "dtype"}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTIVE = {
    *("vars", "dir", "attrgetter", "methodcaller"),
    *("__dict__", "__getattribute__", "__reduce_ex__", "__getstate__"),
}


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Conservative: an unrecognized use counts as a use of the whole value."""
    ops = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED]
    globals_, attributes, cells = (set[tuple[str, Use]]() for _ in range(3))
    imports, is_reflective = set[tuple[str, int]](), False
    for at, each in enumerate(ops):
        name = each.argval
        if each.opname in _GLOBAL:
            globals_.add((name, _use(ops, at)))
            if name in _BY_NAME and (literal := _literal_name(ops, at)):
                attributes.add((literal, Extent.WHOLE))
            else:
                is_reflective |= name in _BY_NAME or name in _REFLECTIVE
        elif each.opname in _ATTRIBUTE:
            attributes.add((name, _use(ops, at)))
            is_reflective |= name in _BY_NAME or name in _REFLECTIVE
        elif each.opname == "LOAD_DEREF":
            cells.add((name, _use(ops, at)))
        elif each.opname == "IMPORT_NAME":
            imports.add((name, ops[at - 2].argval))
        elif each.opname == "MATCH_CLASS":
            is_reflective = True
    forwarded = {name for inner in nested_codes(code) for name in inner.co_freevars}
    loaded = {name for name, _ in cells} - forwarded
    cells |= {(name, Extent.WHOLE) for name in code.co_freevars if name not in loaded}
    return Names(globals_, attributes, cells, imports, is_reflective)


def nested_codes(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _use(ops: Sequence[dis.Instruction], at: int) -> Use:
    """What is done with the value that `ops[at]` loads."""
    if not ops[at].opname.startswith("LOAD_") or at + 2 >= len(ops):
        return Extent.WHOLE
    after, then = ops[at + 1], ops[at + 2]
    if after.opname == "LOAD_ATTR" and after.argval in _SIZES:
        return Extent.SIZE
    if after.opname == "LOAD_CONST" and then.opname in ("BINARY_SUBSCR", "STORE_SUBSCR"):
        return Item(after.argval)
    start = at
    while ops[start].opname == "LOAD_ATTR":
        start -= 1
    callee = ops[start - 1]
    is_len = (callee.opname, callee.argval) == ("LOAD_GLOBAL", "len")
    is_only_argument = ops[start].opname in _LOAD_VARIABLE and after.opname == "CALL"
    is_len &= not ops[start].is_jump_target  # Another branch may have loaded another callee.
    return Extent.SIZE if is_len and is_only_argument and after.arg == 1 else Extent.WHOLE


def _literal_name(ops: Sequence[dis.Instruction], at: int) -> str | None:
    """The "name" of `getattr(a.b, "name")`, perhaps with one more simple argument."""
    arguments = []
    for each in ops[at + 1 :]:
        if each.opname in _LOAD_VARIABLE:
            arguments.append(each)
        elif each.opname != "LOAD_ATTR":
            is_whole_call = each.opname == "CALL" and each.arg == len(arguments) > 1
            if is_whole_call and arguments[1].opname == "LOAD_CONST":
                return str(arguments[1].argval)
            break
    return None


def next_store(frame: FrameType) -> str:
    """The instruction by which `frame` stores its next result, such as STORE_ATTR."""
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next((each.opname for each in later if each.opname.startswith("STORE_")), "")
