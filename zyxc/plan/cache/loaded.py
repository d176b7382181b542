"""Caches of loaded plans, bounded in bytes. A dropped plan comes back from the cache on disk."""

from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import LRUCache

from zyxc.machine import usable_memory

V = TypeVar("V")

_ALWAYS_KEPT = 4  # training and evaluation, each with a last partial batch


def capacity() -> int:
    return usable_memory() // 32


def charge(retained_bytes: int, most: int) -> int:
    """What a plan counts for, in a cache that holds no more than `most`."""
    return min(max(retained_bytes, capacity() // most), capacity() // _ALWAYS_KEPT)


def plan_cache(most: int, retained_bytes: Callable[[V], int]) -> LRUCache[Any, V]:
    return LRUCache(capacity(), lambda plan: charge(retained_bytes(plan), most))
