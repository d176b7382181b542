import threading

import zyxc
from zyxc import Tape, Tensor, nn
from zyxc.graph.ops import Op
from zyxc.plan import planner
from zyxc.tensor.tracing.source_lines import noting_every_tape


def sources(frozen, op):
    """The parts of lines behind each instruction of one op, after a `d` for a gradient."""
    program = frozen._trace.program()
    return {
        "d " * origin.is_gradient + origin.text[origin.start : origin.end]
        for at, origin in program.origins
        if program.instructions[at].op is op
    }


def freeze(tape, outputs):
    return tape.freeze(outputs, device="reference")


def test_each_op_has_its_own_part_of_a_line():
    é = Tensor([1.0, 2.0])
    with Tape(é) as tape:
        frozen = freeze(tape, [é.exp() + é.sin()])
    assert sources(frozen, Op.EXP) == {"é.exp()"}
    assert sources(frozen, Op.SIN) == {"é.sin()"}
    assert sources(frozen, Op.ADD) == {"é.exp() + é.sin()"}


def test_gradients_of_any_order_have_the_forward_line():
    x = Tensor([1.0, 2.0])
    with Tape(x) as tape:
        wave = x.sin()
        shares = wave.softmax(0)
        (slope,) = tape.gradient(shares[0], [x])
        (curve,) = tape.gradient(slope.tanh(), [x])
        frozen = freeze(tape, [curve.floor()])
    assert sources(frozen, Op.COS) == {"d x.sin()"}
    assert "d wave.softmax(0)" in sources(frozen, Op.MUL)
    assert sources(frozen, Op.FLOOR) == {"curve.floor()"}
    assert not any(
        "tape." in origin.text[origin.start :] for _, origin in frozen._trace.origins[:-1]
    )


def test_the_innermost_line_of_the_user_counts():
    class Own(nn.Module):
        def forward(self, x):
            return x.tanh()

    model, x = nn.Sequential(nn.Linear(2, 2), Own()), Tensor.ones(3, 2)
    with Tape(x) as tape:
        frozen = freeze(tape, [model(x)])
    assert sources(frozen, Op.TANH) == {"x.tanh()"}
    assert sources(frozen, Op.CONTRACT) == {"model(x)"}


def test_a_replay_on_a_tape_and_a_jitted_function_have_lines():
    x = Tensor([1.0, 2.0])
    with Tape(x) as tape:
        inner = freeze(tape, [x.exp()])
    with Tape(x) as tape:
        (y,) = inner.replay([x])
        outer = freeze(tape, [y.sin()])
    assert sources(outer, Op.EXP) == {"inner.replay([x])"}

    jitted = zyxc.jit(device="reference")(lambda x: x.cos())
    jitted(x)
    ((version,),) = (cache.entries for cache in jitted._caches.values())
    assert sources(version.frozen, Op.COS) == {"x.cos()"}


def test_another_threads_ops_do_not_get_in_between():
    def elsewhere():
        with Tape():
            Tensor([1.0]).cos()

    x = Tensor([1.0, 2.0])
    with Tape(x) as tape:
        (other := threading.Thread(target=elsewhere)).start()
        other.join()
        frozen = freeze(tape, [x.exp()])
    assert sources(frozen, Op.EXP) == {"x.exp()"}


def test_only_a_loop_that_never_freezes_stops_noting():
    x = Tensor([1.0, 2.0])

    def step(freezes):
        with Tape(x) as tape:
            if freezes:
                freeze(tape, [x.exp()])
            return tape._recording.lines.is_noting

    assert all(step(freezes=True) for _ in range(6))
    assert [step(freezes=False) for _ in range(6)] == [True] * 3 + [False] * 3
    with noting_every_tape():
        assert step(freezes=False)


def test_a_stored_plan_is_explained_by_the_source_that_uses_it(report_of, monkeypatch):
    x = Tensor.ones(5, 7)
    with Tape(x) as tape:
        first = x.exp().sum(1)
        tape.freeze([first])
    monkeypatch.setattr(planner, "search", None)
    with Tape(x) as tape:
        grown = x.exp()
        second = grown.sum(1)
        frozen = tape.freeze([second])
    lines = {line.text for kernel in report_of(frozen).kernels for line in kernel.lines}
    assert lines == {"grown = x.exp()", "second = grown.sum(1)"}
