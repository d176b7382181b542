"""Values and text as they are spelled in C."""

import re

from zyxc.graph.dtypes import DType

_NOT_PLAIN = re.compile(rb'[^ -~]|["\\?]')  # Question marks could make a trigraph.
_FLOAT_TYPES = {DType.F32: "float", DType.F64: "double"}


def string(text: str) -> str:
    """A literal in which no character means anything to the compiler. It also suits a `//`."""
    raw = text.encode(errors="backslashreplace")
    escaped = _NOT_PLAIN.sub(lambda found: rb"\%03o" % found[0][0], raw)
    return f'"{escaped.decode()}"'


def element_type(dtype: DType) -> str:
    """F16 and BF16 cross the interface as their bits."""
    if dtype is DType.Bool:
        return "bool"
    if dtype.is_half:
        return "uint16_t"
    return _FLOAT_TYPES.get(dtype, f"{dtype.value}_t")


def formatting(message: str, details: list[tuple[DType, str]]) -> str:
    """Arguments for `printf` that fill each `{}` with a scalar, given by its dtype and address."""
    first, *later = message.replace("%", "%%").split("{}", len(details))
    pattern, values = first, []
    for (dtype, address), rest in zip(details, later, strict=False):
        conversion, widen = _conversion(dtype)
        pattern += conversion + rest
        values.append(f"{widen}(*(const {element_type(dtype)} *){address})")
    return ", ".join([string(pattern), *values])


def _conversion(dtype: DType) -> tuple[str, str]:
    if dtype.is_half:
        return "%g", f"zx_from_{dtype.name.lower()}"
    if dtype.is_float:
        return "%.9g" if dtype is DType.F32 else "%.17g", "(double)"
    return ("%lld", "(long long)") if dtype.is_signed else ("%llu", "(unsigned long long)")
