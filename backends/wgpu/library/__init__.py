"""The WGSL functions that kernels call. One whose name ends in `_T` exists for f32 and for f64."""

import functools
import re
from importlib import resources

from zyxc.backends.wgpu.library.constants import constants
from zyxc.backends.wgpu.library.series import SERIES, polynomial
from zyxc.graph.dtypes import DType

_FUNCTION = re.compile(r"^fn (\w+)\((?:[^\n]*\}$|.*?^\})", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"\b(\w+_\w+)\(")
_CAPITALS = re.compile(r"\b[A-Z][A-Z0-9_]*\b|(?<=_)T\b")


def needed_by(source: str) -> dict[str, str]:
    """The definition of each function that `source` calls, directly or not."""
    found: dict[str, str] = {}
    waiting = [source]
    while waiting:
        for name in _CALL.findall(waiting.pop()):
            if name not in found and (text := _definition(name)):
                found[name] = text
                waiting.append(text)
    return found


@functools.cache
def _written() -> dict[str, str]:
    files = (each for each in resources.files(__name__).iterdir() if each.name.endswith(".wgsl"))
    return {at[1]: at[0] for each in files for at in _FUNCTION.finditer(each.read_text("utf-8"))}


@functools.cache
def _definition(name: str) -> str | None:
    stem, _, suffix = name.rpartition("_")
    if name in _written() or suffix not in ("f32", "f64"):
        return _written().get(name)
    dtype, series = DType[suffix.upper()], stem.removesuffix("_series")
    is_series = series != stem and series in SERIES
    generic = polynomial(series, dtype) if is_series else _written()[f"{stem}_T"]
    return _CAPITALS.sub(lambda word: constants(dtype).get(word[0], word[0]), generic)
