"""Counting the plans that a program makes."""

import contextlib
from unittest import mock

from zyxc import FrozenTape


@contextlib.contextmanager
def noted_plans():
    """A list of the plans that are made within the block."""
    plans, freeze = [], FrozenTape.__init__

    def noting(frozen, *arguments, **options):
        freeze(frozen, *arguments, **options)
        plans.append(frozen.plan)

    with mock.patch.object(FrozenTape, "__init__", noting):
        yield plans
