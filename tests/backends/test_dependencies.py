"""Which steps may run side by side."""

import pytest

from zyxc import Tape, Tensor, scan
from zyxc.backends.c.runtime.step_table import step_rows
from zyxc.backends.dependencies import Footprints, waves
from zyxc.backends.executable import Code, Executable, Jump, Place, Step
from zyxc.graph.dtypes import DType
from zyxc.graph.node import TensorType

LINE = TensorType((16,), DType.F32)
INPUT, OUTPUT, FIRST, SECOND, OVER_BOTH, VIEW, COUNTER = range(7)
PLACES = (
    Place("input", 0, LINE),
    Place("output", 0, LINE),
    Place("arena", 0, LINE),
    Place("arena", 64, LINE),
    Place("arena", 32, LINE),
    Place("view", 0, TensorType((4,), DType.F32)),
    Place("arena", 128, TensorType((), DType.I64)),
)
COPY = Code("", 1, (), written=(1,))


def lengths(*steps, most=8):
    footprints = Footprints(Executable(PLACES, (), steps, 192))
    return [len(wave) for wave in waves(steps, footprints, most)]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        pytest.param((INPUT, SECOND), [2], id="two reads"),
        pytest.param((FIRST, SECOND), [1, 1], id="a read after a write"),
        pytest.param((SECOND, INPUT), [1, 1], id="a write after a read"),
        pytest.param((SECOND, FIRST), [1, 1], id="two writes"),
        pytest.param((INPUT, OVER_BOTH), [1, 1], id="memory that is used again"),
    ],
)
def test_steps_wait_only_where_one_writes_bytes_that_the_other_uses(second, expected):
    assert lengths(Step(COPY, (INPUT, FIRST)), Step(COPY, second)) == expected


def test_a_view_stands_for_all_of_its_base():
    begin = Step(Jump(0, 4), (COUNTER, VIEW, FIRST), (0, 16, 0))
    assert lengths(begin, Step(COPY, (INPUT, VIEW)), Step(COPY, (FIRST, OUTPUT))) == [1, 1, 1]
    assert lengths(begin, Step(COPY, (INPUT, VIEW)), Step(COPY, (SECOND, OUTPUT))) == [1, 2]


def test_code_that_does_not_say_what_it_writes_runs_alone():
    steps = Step(COPY, (INPUT, FIRST)), Step(Code("", 1), (SECOND,)), Step(COPY, (INPUT, OUTPUT))
    assert lengths(*steps) == [1, 1, 1]


def test_a_wave_is_no_longer_than_allowed():
    steps = [Step(COPY, (INPUT, each)) for each in (FIRST, SECOND, OUTPUT)]
    assert lengths(*steps, most=2) == [2, 1]


def test_small_steps_of_a_long_scan_stay_on_one_thread():
    def step(carry, row):
        return carry, (row.sum(), row[::2].sin())

    rows = Tensor.ones(20_000, 8)
    with Tape(rows) as tape:
        _, stacked = scan(step, Tensor(0.0), rows)
        frozen = tape.freeze([each.sin() for each in stacked], tune=0, device="c")
    executable = frozen._plan.executable
    first, last = (at for at, x in enumerate(executable.all_steps) if isinstance(x.action, Jump))
    kernels, operands = dict.fromkeys(executable.codes), executable.all_steps
    body = step_rows(executable, kernels, operands)[first + 1 : last]
    wave_lengths, widths = zip(*(row[4:6] for row in body), strict=True)
    assert max(wave_lengths) > 1 and set(widths) == {1}
