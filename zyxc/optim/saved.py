"""The names in an optimizer's state dict, and reading one back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zyxc.errors import FormatError
from zyxc.graph.dtypes import Array
from zyxc.nn.arguments import require_between
from zyxc.nn.state import require_keys, require_mapping
from zyxc.optim.groups import RATE, Options
from zyxc.tensor.tensor import Tensor

MEMBERSHIP = "group_of_parameter"
_REMEDY = "load what state_dict() gave, into an optimizer of the same kind with the same groups"


class Saved(NamedTuple):
    """The state of one parameter."""

    group: int
    arrays: dict[str, Array]


def setting_key(group: int, name: str) -> str:
    return f"param_groups.{group}.{name}"


def state_key(parameter: int, name: str) -> str:
    return f"state.{parameter}.{name}"


def parsed(
    state: Mapping[str, Any],
    current: Sequence[Options],
    checked: Callable[[Options], Options],
    state_names: Callable[[Options], Sequence[str]],
) -> tuple[list[float], list[Options], dict[int, Saved]]:
    """Each group's rate, each group's options, and each parameter's state, all validated."""
    require_mapping(state)
    keys = [MEMBERSHIP]
    keys += [setting_key(at, name) for at, group in enumerate(current) for name in (RATE, *group)]
    require_keys([key for key in keys if key not in state], [], _REMEDY)
    rates, options = [], []
    for at, group in enumerate(current):
        settings = {name: _array(state[setting_key(at, name)]).tolist() for name in (RATE, *group)}
        rates.append(settings.pop(RATE))
        require_between("load_state_dict", 0, learning_rate=rates[-1])
        options.append(checked(settings))

    membership = _array(state[MEMBERSHIP])
    if membership.ndim != 1 or not np.isin(membership, range(len(current))).all():
        raise FormatError(
            f"load_state_dict: {MEMBERSHIP} is {membership}, but this optimizer's groups are "
            f"numbered 0 to {len(current) - 1}; {_REMEDY}"
        )
    groups = dict(enumerate(map(int, membership)))
    names = {number: state_names(options[at]) for number, at in groups.items()}
    keys += [state_key(number, name) for number in names for name in names[number]]
    require_keys([key for key in keys if key not in state], sorted(set(state) - set(keys)), _REMEDY)
    saved = {}
    for number, at in groups.items():
        arrays = {name: _array(state[state_key(number, name)]) for name in names[number]}
        saved[number] = Saved(at, arrays)
    return rates, options, saved


def _array(value: Any) -> Array:
    return (value if isinstance(value, Tensor) else Tensor(np.asarray(value))).numpy()
