"""Making signal handlers, such as the one for Ctrl-C, wait until a change is whole.

Python runs them between any two bytecodes of the main thread. Masking the signals would not stop
that, since any other thread may receive them.
"""

import functools
import importlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

# The same functions as in `signal`, whose wrappers take several times as long as they do.
_handlers = importlib.import_module("_signal")
# What users, timeouts and job schedulers stop a program with.
_SIGNALS = [
    int(signal.Signals[f"SIG{name}"]) for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2")
]

_is_holding = False
_held: dict[int, Callable[[], object]] = {}


def uninterrupted(action: Callable[..., T], *arguments: object) -> T:
    """`action(*arguments)`, and only then the handlers of the signals that came meanwhile."""
    global _is_holding
    if not _is_main_thread():
        return action(*arguments)
    own = {number: each for number in _SIGNALS if callable(each := _handlers.getsignal(number))}
    try:
        _is_holding = True
        for number, handler in own.items():
            _handlers.signal(number, functools.partial(_receive, handler))
        return action(*arguments)
    finally:
        try:
            for number, handler in own.items():
                _handlers.signal(number, handler)
        finally:
            _is_holding = False
            deliver()


def deliver() -> None:
    """Run the handlers that are waiting. A wait that may never end has to call this."""
    if _held and _is_main_thread():
        try:
            _held.pop(next(iter(_held)))()
        finally:
            deliver()


def _receive(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    if _is_holding:
        _held[number] = functools.partial(handler, number, frame)
    else:  # Another signal broke in before this one's handler was put back.
        handler(number, frame)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _forget() -> None:
    global _is_holding
    _is_holding = False
    _held.clear()


os.register_at_fork(after_in_child=_forget)
