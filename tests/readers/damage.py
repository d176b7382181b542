"""Ways to damage a file, and the bounds within which a reader has to deal with one."""

import contextlib
import copy
import os
import signal
import tracemalloc

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_TIMES = int(os.environ.get("FUZZ_TIMES", "1"))
_MOST_CPU_SECONDS = 30
_MOST_BYTES = 256 << 20

EDGES = [0, 1, 2, 63, 64, 65, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**48, 2**63 - 1, 2**64 - 1]
# Pieces that mean something to C, printf, SQL, a shell, a template or a terminal.
_SYNTAX = [
    '"',
    "\\",
    "\n",
    "\r",
    "*/",
    "??/",
    "#error",
    "%s%n",
    "{}",
    "{{7}}",
    "';--",
    "\x1b[",
    "\0",
]
texts = st.lists(st.sampled_from(_SYNTAX) | st.text(max_size=3), max_size=6).map("".join)
_scalars = st.one_of(
    st.integers(-2, 9),
    st.sampled_from([*EDGES, -(2**63), 10**400, 5e-324, 1e300, True, None, "\ud800", "\x7f\x9b"]),
    st.floats(),
    texts,
)
json_values = (
    _scalars | st.lists(_scalars, max_size=3) | st.dictionaries(texts, _scalars, max_size=2)
)


def fuzzing(examples):
    """The same examples on every run, unless FUZZ_TIMES asks for more."""
    return settings(
        max_examples=examples * _TIMES,
        derandomize=_TIMES == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Hang(BaseException):
    """Not an Exception, which a reader might take for damage."""


@contextlib.contextmanager
def bounded(*refusals):
    """The block may raise one of `refusals`, but may neither hang nor ask for much memory."""

    def give_up(*_):
        raise Hang

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    tracemalloc.start()
    try:
        with contextlib.suppress(*refusals):
            yield
        assert tracemalloc.get_traced_memory()[1] < _MOST_BYTES
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@st.composite
def damaged_bytes(draw, whole, places=None):
    """`whole` with a few stretches overwritten, removed or inserted, or with its end cut off."""
    contents, chance = bytearray(whole), draw(st.randoms(use_true_random=True))
    words = st.builds(
        lambda number, size, order: (number % 256**size).to_bytes(size, order),
        st.sampled_from(EDGES),
        st.sampled_from([1, 4, 8]),
        st.sampled_from(["little", "big"]),
    )
    for patch in draw(st.lists(words | st.binary(max_size=4), min_size=1, max_size=3)):
        at = chance.choice(places or range(len(whole)))
        contents[at : at + chance.choice([len(patch)] * 9 + [0, 3, len(whole)])] = patch
    return bytes(contents)


@st.composite
def damaged_json(draw, whole):
    """`whole` with a few values removed, repeated or replaced, often by one that is plausible."""
    data, chance = copy.deepcopy(whole), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 2))):
        if not (places := list(_places(data))):
            break
        holder, key = chance.choice(places)
        old, way = holder[key], draw(st.sampled_from(["like", "like", "near", "any", "remove"]))
        if way == "like":
            alike = [h[k] for h, k in places if k == key and type(h[k]) is type(old)]
            holder[key] = copy.deepcopy(chance.choice(alike))
        elif way == "near" and type(old) is int:
            holder[key] = old + chance.choice([-1, 1])
        elif way == "remove":
            del holder[key]
        else:
            holder[key] = draw(json_values)
    return data


def _places(data):
    members = data.items() if isinstance(data, dict) else enumerate(data)
    for key, value in members:
        yield data, key
        if isinstance(value, dict | list):
            yield from _places(value)
