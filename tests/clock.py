"""A clock for tuning budgets that counts work, so that a search is as long on any machine.

A budget of one second buys ten trials. Kernels are still timed by the real clock, and so are the
timeouts of MPI and of the storage server.
"""

import math
import sys
import time

from zyxc.tune.measure import trials, worker_races, worker_tasks
from zyxc.tune.measure.timing import Duration
from zyxc.tune.measure.worker import Worker

_SECONDS = {worker_tasks.trial: 0.1, worker_races.race: 0.25}
_RACE = Duration(0.02, 0.3)  # by the real clock, whatever the budget
_TICK = 1e-4  # for each reading, so that a loop that does no work ends too
_ON_REAL_TIME = ("zyxc.ranks", "zyxc.tune.farm")

now = 0.0


def install():
    """Replace `time.monotonic` for zyxc's planner and tuner, for the rest of this process."""
    real, call = time.monotonic, Worker.call

    def monotonic():
        global now
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not caller.startswith("zyxc.") or caller.startswith(_ON_REAL_TIME):
            return real()
        now += _TICK
        return now

    def counted_call(worker, function, *arguments):
        global now
        now += _SECONDS.get(function, 0)
        if function is worker_races.race:
            arguments = (*arguments[:2], _RACE, *arguments[3:])
        return call(worker, function, *arguments)

    time.monotonic, Worker.call = monotonic, counted_call
    trials.GRACE_SECONDS = math.inf
