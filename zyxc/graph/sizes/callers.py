"""Telling the user's code from zyxc's own, by the frames on the stack."""

import sys
import warnings
from types import FrameType

from zyxc.errors import ZyxcWarning

_LIBRARIES = ("zyxc", "numpy")
_NEUTRAL = sys.stdlib_module_names | {"cachetools"}


def _package(frame: FrameType) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name.partition(".")[0]


def is_users(frame: FrameType) -> bool:
    """Whether the user's code is what runs this frame, perhaps through Python's own library."""
    while (package := _package(frame)) in _NEUTRAL and frame.f_back:
        frame = frame.f_back
    return package not in _LIBRARIES


def user_frame() -> FrameType:
    """The innermost frame of this thread that is the user's."""
    frame = sys._getframe(1)
    while frame.f_back and _package(frame) in _LIBRARIES:
        frame = frame.f_back
    return frame


def warn_user(message: str) -> None:
    """At the user's line, however deep in zyxc this is."""
    caller = user_frame()
    shown = caller.f_globals.setdefault("__warningregistry__", {})
    file, line, module = (
        caller.f_code.co_filename,
        caller.f_lineno,
        caller.f_globals.get("__name__"),
    )
    warnings.warn_explicit(message, ZyxcWarning, file, line, module or "<unknown>", shown)
