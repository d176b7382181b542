"""Locks that survive `fork`."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock that a forked child finds free if a thread that it lacks was holding it."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_orphans() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` does for its own


os.register_at_fork(after_in_child=_free_orphans)
