"""`@jit`: freeze a function once for each signature of its arguments, then replay it."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

from cachetools import LRUCache

from zyxc.errors import DTypeError
from zyxc.graph.node import Shape
from zyxc.graph.sizes.callers import warn_user
from zyxc.graph.sizes.history import SizeHistory
from zyxc.graph.sizes.symbols import value_of
from zyxc.locks import fork_safe_lock
from zyxc.plan import Options
from zyxc.plan.cache import loaded
from zyxc.tensor.jit import mutations
from zyxc.tensor.jit.entries import CacheEntry, Signature, call_python, traced
from zyxc.tensor.tracing.frozen import FrozenTape
from zyxc.tensor.tracing.recording import thread
from zyxc.tensor.trees import (
    flatten_call,
    with_weak_refs,
    without_floats,
    without_sizes,
)

if TYPE_CHECKING:
    from zyxc.tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
_Traced: TypeAlias = tuple[CacheEntry, str | None]  # and any side effect

_MAX_SIGNATURES = 128
_MAX_ENTRIES = 8  # for each signature
_MAX_FLOATS = 8  # More signatures that differ only in floats suggest a rate or a time.
_MAX_FREEZES_IN_A_ROW = (
    2  # After this many in a row, a trace is frozen only once it is needed again.
)
_clock = itertools.count()


@overload
def jit(function: Callable[P, R], /) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    device: str | None = None,
    tune: float | None = None,
    disable: Iterable[str] = (),
    precision: str | None = None,
    math: str | None = None,
    memory: int | None = None,
    dynamic: bool = True,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, *, dynamic: bool = True, **options: Any) -> Any:
    """Compile a function of tensors. The options are those of `Tape.freeze`.

    Once an axis is seen to vary, one plan serves all its sizes, unless `dynamic` is False.

    >>> import zyxc
    >>> double = zyxc.jit(lambda x: x * 2)
    >>> double(zyxc.Tensor([1.0, 2.0])).tolist()
    [2.0, 4.0]
    """
    Options.resolve(**options)
    if function is None:
        return lambda function: Jitted(function, options, dynamic)
    return Jitted(function, options, dynamic)


@dataclass(slots=True)
class _Family:
    """The signatures that differ only in their tensors' sizes."""

    history: SizeHistory = field(default_factory=SizeHistory)
    # Its last trace had no side effect, so one that turns out to need exact sizes can be repeated.
    is_pure: bool = False
    specialized_for: str = ""

    def generalized(
        self, trace: Callable[[list[Shape]], _Traced], shapes: list[Shape], freezes: bool
    ) -> _Traced | None:
        """A trace in which sizes vary. If some cannot, they are pinned, and there is none."""
        try:
            entry, side_effect = trace(self.history.symbolic(shapes))
            fixed = [guard for guard in entry.trace.guards if guard.test == "fixed"]
            if self.history.pin(fixed):
                self.specialized_for = f"{fixed[0].file}:{fixed[0].line} needs a size's value"
                return (entry, side_effect) if side_effect else None
            if freezes and not side_effect:  # This too may fail, as for want of memory.
                entry.frozen = FrozenTape(entry.trace, **entry.options)
            return entry, side_effect
        except Exception as error:
            failure = f"it fails on sizes that vary ({error})"
        trace(shapes)  # The fault may be in this call's arguments.
        self.history.pin()
        self.specialized_for = failure
        return None


@dataclass(slots=True, weakref_slot=True)
class _TraceCache:
    """The traces for one signature, newest first."""

    floatless: Signature  # the signature with its floats erased
    family: _Family
    version: int | None  # of the family's history, if this is for sizes that vary
    entries: list[CacheEntry] = field(default_factory=list)
    traces_in_a_row: int = 0
    had_side_effect: bool = False  # in its last call
    used_at: int = 0


class Jitted(Generic[P, R]):
    """A function under `jit`."""

    # Each call reads these, and slots are quicker than a dict that `update_wrapper` has filled.
    __slots__ = ("__dict__", "__weakref__", "_caches", "_lock")

    def __init__(
        self, function: Callable[P, R], options: dict[str, Any], dynamic: bool = True
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., R] = function
        self._options, self._dynamic = options, dynamic
        self._families: LRUCache[Signature, _Family] = LRUCache(_MAX_SIGNATURES)
        self._caches: dict[Signature, _TraceCache] = {}
        self._reported: set[str] = set()
        # While it is traced, the function's state points at values that are yet to be rolled back.
        self._lock = fork_safe_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as of a model that holds a jitted method, starts with no traces."""
        return Jitted, (self._function, self._options, self._dynamic)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tensors: dict[int, Tensor] = {}
        signature = flatten_call(args, kwargs, tensors)
        if thread.open:
            result, edits = call_python(self._function, signature, list(tensors.values()))
        else:
            with self._lock:
                try:
                    cache = self._caches.get(signature) or self._cache_for(signature, tensors)
                except TypeError as error:
                    raise DTypeError(
                        "jit compiles once per value of each argument that is no tensor, but got "
                        f"an {error}; pass tensors, hashable values, or containers of them"
                    ) from None
                for entry in cache.entries:
                    if not entry.miss_reason(tensors):
                        cache.traces_in_a_row, cache.had_side_effect = 0, False
                        break
                else:
                    cache, entry = self._new_entry(cache, signature, tensors)
                entry.used_at = cache.used_at = next(_clock)
                is_frozen = cache.traces_in_a_row <= _MAX_FREEZES_IN_A_ROW
                is_frozen &= not (entry.sizes and cache.had_side_effect)
                if not entry.frozen:
                    self._unload_oldest()
                result, edits = entry.call([*tensors.values()], is_frozen)
        if edits:
            mutations.apply(edits, [*kwargs.values(), *args])
        return result

    def explain(self) -> str:
        """The plan that the last call ran, as `FrozenTape.explain` gives it."""
        with self._lock:
            last = max(self._caches.values(), key=lambda cache: cache.used_at, default=None)
            entries = (
                (each for each in last.entries if each.used_at == last.used_at) if last else ()
            )
            frozen = next((each.frozen for each in entries), None)
        text = frozen.explain() if frozen else "No plan is kept from the last call."
        if last and (cause := last.family.specialized_for):
            text += f"\nSome sizes have a plan each, since {cause}."
        return text

    def _cache_for(self, signature: Signature, tensors: dict[int, Tensor]) -> _TraceCache:
        """The cache for the sizes that have varied, or if there are none, a new one."""
        sizeless = tuple(map(without_sizes, signature))
        if not (family := self._families.get(sizeless)):
            family = self._families[tuple(map(with_weak_refs, sizeless))] = _Family()
        shapes = family.history.note(_shapes(tensors.values())) if self._dynamic else ()
        if not (family.is_pure and any(None in shape for shape in shapes)):
            return self._new_cache(signature, family, None)
        version = family.history.version
        general = (*sizeless, ("sizes", (version, shapes), ()))
        if general not in self._caches:
            for key, cache in list(self._caches.items()):
                if cache.family is family and cache.version not in (None, version):
                    del self._caches[key]
        return self._caches.get(general) or self._new_cache(general, family, version)

    def _new_cache(self, signature: Signature, family: _Family, version: int | None) -> _TraceCache:
        signature = tuple(map(with_weak_refs, signature))
        caches = self._caches
        cache = _TraceCache(tuple(map(without_floats, signature)), family, version)
        if (
            family.specialized_for
            and sum(x.family is family for x in caches.values()) > _MAX_ENTRIES
        ):
            self._warn_once(f"is compiled anew for each size, since {family.specialized_for}.")
        if sum(other.floatless == cache.floatless for other in caches.values()) >= _MAX_FLOATS:
            self._warn_once(
                "is compiled anew for each value of a float among its arguments, and has now had "
                f"more than {_MAX_FLOATS}. If that float keeps changing, pass it as a tensor."
            )
        elif len(caches) >= _MAX_SIGNATURES:
            self._warn_once(
                f"keeps only the {_MAX_SIGNATURES} signatures of its arguments that it used last, "
                "and has now had more. Pad inputs to fewer shapes, and pass numbers that vary as "
                "tensors."
            )
        if len(caches) >= _MAX_SIGNATURES:
            del caches[min(caches.items(), key=lambda item: item[1].used_at)[0]]
        caches[signature] = cache
        return cache

    def _new_entry(
        self, cache: _TraceCache, signature: Signature, tensors: dict[int, Tensor]
    ) -> tuple[_TraceCache, CacheEntry]:
        reason = next(
            (each.miss_reason(tensors) for each in cache.entries), "an object that it uses"
        )
        on_death = functools.partial(_drop_dead_entries, weakref.ref(cache))
        given, family = list(tensors.values()), cache.family
        trace = functools.partial(traced, self._function, self._options, signature, given, on_death)
        found: _Traced | None
        if cache.version is None:
            found = trace(_shapes(given))
        elif not (
            found := family.generalized(
                trace, _shapes(given), cache.traces_in_a_row < _MAX_FREEZES_IN_A_ROW
            )
        ):
            return self._new_entry(self._cache_for(signature, tensors), signature, tensors)
        entry, side_effect = found
        self._unload_oldest()
        family.is_pure = not side_effect
        cache.traces_in_a_row += 1
        # A first call often has one, as when a layer builds its weights.
        if side_effect and cache.had_side_effect:
            self._warn_once(
                f"{side_effect}, which no replay can repeat, so it is traced on every call. Do "
                "that outside the function, or keep the state in a tensor and assign() to it."
            )
        cache.had_side_effect = bool(side_effect)
        if not side_effect:
            if len(cache.entries) == _MAX_ENTRIES or cache.traces_in_a_row > _MAX_ENTRIES:
                self._warn_once(
                    f"has been traced more than {_MAX_ENTRIES} times for the same signature of its "
                    f"arguments, last for a change in {reason}. Keep a value that changes in a "
                    "tensor, assign() to that, and compute with it instead of reading it."
                )
            cache.entries = [entry, *cache.entries][:_MAX_ENTRIES]
        return cache, entry

    def _unload_oldest(self) -> None:
        """Make room for one more plan. An entry that loses its own keeps its trace."""
        entries = (entry for cache in self._caches.values() for entry in cache.entries)
        room = loaded.capacity()
        for entry in sorted(entries, key=lambda each: -each.used_at):
            if entry.frozen:
                room -= loaded.charge(
                    entry.frozen._plan.retained_bytes, _MAX_SIGNATURES * _MAX_ENTRIES
                )
                entry.frozen = entry.frozen if room > 0 else None

    def _warn_once(self, problem: str) -> None:
        """Warn once about retracing that is correct but slow."""
        if problem not in self._reported:
            self._reported.add(problem)
            warn_user(f"a function under jit {problem}")


def _drop_dead_entries(reference: weakref.ref[_TraceCache], _: object) -> None:
    if cache := reference():
        cache.entries = [
            entry for entry in cache.entries if all(each() is not None for each in entry.objects)
        ]


def _shapes(tensors: Iterable[Tensor]) -> list[Shape]:
    return [tuple(map(value_of, tensor._node.shape)) for tensor in tensors]
