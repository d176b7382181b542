"""Work that several ranks need at the same point, done by one of them."""

from collections.abc import Callable

from zyxc.ranks.world import peers


def made_once(key: str, make: Callable[[], bytes]) -> bytes | None:
    """Call `make` on the first of the ranks that are asking for `key`, while the others sleep.

    The others get its result. None means that this rank called `make`, or `make` raised.
    """
    job = peers()
    if job is None:
        make()
        return None
    first, *others = job.progress.result(job.planning(key))
    if job.rank != first:
        return job.progress.result(job.receive(first)) or None
    made = b""
    try:
        made = make()
    finally:
        job.progress.result(job.send(made, others))
    return None
