"""Searches that get somewhere, however busy the machine is."""

_BUDGETS = (1, 2, 4, 8, 16, 32)


def searched(freeze, until=lambda frozen: frozen.plan.trials):
    """`freeze(seconds)`, with ever more seconds, since a short budget may end before any trial."""
    for seconds in _BUDGETS:
        if until(frozen := freeze(seconds)):
            return frozen
    raise AssertionError(f"a search of {seconds} s got no further than:\n{frozen.explain()}")
