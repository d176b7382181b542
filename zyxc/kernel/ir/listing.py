"""The loop IR's printer and verifier. A custom kernel's digest is a hash of this text."""

from collections.abc import Iterator, Sequence

from zyxc.graph.dtypes import from_bits
from zyxc.kernel.ir.index import Index, Variable
from zyxc.kernel.ir.loops import (
    Access,
    Assign,
    Bind,
    Buffer,
    Define,
    Foreign,
    If,
    Intrinsic,
    Loop,
    LoopKernel,
    Prefetch,
    Space,
    Statement,
    Store,
    Value,
    used_by,
)


class Names:
    """Numbers values and variables in the order they appear, so equal kernels print alike."""

    def __init__(self) -> None:
        self._names: dict[Value | Variable, str] = {}

    def __call__(self, thing: Value | Variable) -> str:
        if thing not in self._names:
            stem = f"{thing.name}_" if isinstance(thing, Variable) else "v"
            self._names[thing] = f"{stem}{len(self._names)}"
        return self._names[thing]


def listing(kernel: LoopKernel) -> str:
    lines = [_declaration(buffer) for buffer in kernel.arguments]
    for function in dict.fromkeys(kernel.functions):
        kind = "invariant function" if function.is_invariant else "function"
        kind = f"{function.language} function" if isinstance(function, Foreign) else kind
        lines.append(f"{kind} on {function.threads} threads:")
        lines += [f"  {_declaration(buffer)}" for buffer in function.locals]
        lines += _lines(function.body, Names(), "  ")
    return "\n".join(lines)


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.space.value} {buffer.name}: {buffer.dtype}[{buffer.size}]"


def _lines(body: Sequence[Statement], name: Names, indent: str) -> Iterator[str]:
    def text(part: object) -> str:
        if isinstance(part, Access):
            width = f" +{part.width}" if part.width > 1 else ""
            guard = " guarded" if part.is_guarded else ""
            return f"{part.buffer.name}[{text(part.index)}{width}{guard}]"
        if isinstance(part, Index):
            return part.format(name)
        return name(part) if isinstance(part, Value | Variable) else str(part)

    for statement in body:
        match statement:
            case Define(value, op, operands, attr):
                shown = (
                    from_bits(attr, value.dtype)
                    if isinstance(attr, int) and op is Intrinsic.LITERAL
                    else attr
                )
                arguments = ", ".join(map(text, [*operands, *([] if attr is None else [shown])]))
                kind = f"{value.dtype}x{value.lanes}" if value.lanes > 1 else str(value.dtype)
                yield f"{indent}{name(value)}: {kind} = {op.name.lower()}({arguments})"
            case Assign(target, value) | Bind(target, value) | Store(target, value):
                yield f"{indent}{text(target)} = {name(value)}"
            case Prefetch(access):
                yield f"{indent}prefetch {text(access)}"
            case Loop(variable, start, stop, kind, inner):
                yield f"{indent}{kind.value} {name(variable)} in {text(start)}..{text(stop)}:"
                yield from _lines(inner, name, indent + "  ")
            case If(conditions, then, otherwise):
                yield f"{indent}if {' and '.join(f'{text(c)} >= 0' for c in conditions)}:"
                yield from _lines(then, name, indent + "  ")
                if otherwise:
                    yield f"{indent}else:"
                    yield from _lines(otherwise, name, indent + "  ")
            case _:
                yield f"{indent}barrier"


def verify(kernel: LoopKernel) -> None:
    """Raise ValueError at the first use of something out of scope, or at an invalid store."""
    for function in kernel.functions:
        _verify(function.body, {*kernel.arguments, *function.locals})


def _verify(body: Sequence[Statement], outer: set[Buffer | Value | Variable]) -> None:
    scope = set(outer)
    for statement in body:
        for name in used_by(statement):
            if name not in scope:
                raise ValueError(f"{name} is used outside its scope")
        match statement:
            case Define(name) | Bind(name):
                scope.add(name)
            case Assign(target, value):
                fits = target.dtype is value.dtype and target.lanes == value.lanes
                if not target.is_mutable or not fits:
                    raise ValueError(f"{value} cannot be assigned to {target}")
            case Store(access, value):
                fits = value.dtype is access.buffer.dtype and access.width <= value.lanes
                if access.buffer.space is Space.INPUT or not fits:
                    raise ValueError(f"{value} cannot be stored in {access.buffer}")
            case Loop(variable, body=inner):
                _verify(inner, scope | {variable})
            case If(_, then, otherwise):
                _verify(then, scope)
                _verify(otherwise, scope)
