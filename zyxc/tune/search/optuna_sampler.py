"""Optuna, in memory, through ask and tell. Importing this module is slow."""

import warnings
import zlib
from collections.abc import Mapping

import optuna

from zyxc.kernel.template import Schedule

_RANDOM_TRIALS = 4  # Few, since default schedules and seeds are told before the first ask.
_MOST_CATEGORIES = 3


class Sampler:
    """Suggests points of a space. A parameter with many values is searched by their position."""

    def __init__(self, space: Mapping[str, tuple[int, ...]], name: str) -> None:
        self._space = space
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            parameter: optuna.distributions.IntDistribution(0, len(values) - 1)
            if len(values) > _MOST_CATEGORIES
            else optuna.distributions.CategoricalDistribution(range(len(values)))
            for parameter, values in space.items()
        }
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                sampler = optuna.samplers.TPESampler(
                    seed=zlib.crc32(name.encode()),
                    n_startup_trials=_RANDOM_TRIALS,
                    multivariate=True,
                )
            self._study = optuna.create_study(sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def ask(self) -> Schedule:
        """A point that may be illegal or a repeat. It counts for nothing until it is told."""
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return {name: self._space[name][at] for name, at in trial.params.items()}

    def tell(self, schedule: Schedule, seconds: float) -> None:
        """The time of any point, asked for or not. It is infinite for a useless one."""
        if all(schedule.get(name) in values for name, values in self._space.items()):
            positions = {name: values.index(schedule[name]) for name, values in self._space.items()}
            self._study.add_trial(
                optuna.trial.create_trial(
                    params=positions, distributions=self._distributions, value=seconds
                )
            )
