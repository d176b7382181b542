"""Where a plan puts its collectives. One process can plan them, and runs them as copies."""

import numpy as np
import pytest

import zyxc
from tests.tapes.training import assert_same_state, batches, network, train_step
from zyxc import FormatError, Tape, Tensor, nn, optim
from zyxc.backends.executable import WAIT, Code
from zyxc.graph.host.collectives import is_collective
from zyxc.graph.saved import encoding
from zyxc.tensor.handle import node_of, wrap
from zyxc.tensor.tracing import buckets


def reduced(tensors):
    return list(map(wrap, buckets.reduced(list(map(node_of, tensors)), "mean")))


def frozen(model, optimizer, x, y, **options):
    x, y = Tensor(x), Tensor(y)
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, reduced(tape.gradient(loss, model)))
        return tape.freeze([loss], inputs=[x, y], **options)


@pytest.mark.parametrize("dtype", [zyxc.DType.F32, zyxc.DType.BF16])
def test_each_bucket_is_sent_before_the_next_layers_backward_pass(dtype):
    layers = [each for _ in range(3) for each in (nn.Linear(384, 384), nn.Tanh())]
    model = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(384, affine=False), *layers).to(dtype)
    x = Tensor.ones(8, 384).to(dtype).realize()
    plan = frozen(model, optim.SGD(0.1), x, np.zeros(8, int), device="c")._plan
    marks = {"all_reduce": "s", "contract": "p"}
    order = "".join(marks.get(op, "") for kernel in plan.kernels for op in kernel.ops)
    assert order.count("s") == 3 and "ss" not in order
    actions = [step.action for step in plan.executable.steps]
    sends = [at for at, action in enumerate(actions) if is_collective(action)]
    assert [actions[at].parameters[-1] for at in sends] == [0, 1, 2]
    assert actions.index(WAIT) > sends[-1]
    assert all(isinstance(action, Code) or action == WAIT for action in actions[sends[-1] + 1 :])


def test_every_kind_of_state_advances_as_without_collectives(backend):
    plain = network()
    for x, y in batches():
        train_step(*plain, Tensor(x), Tensor(y))
    planned = network()
    step = frozen(*planned, *batches()[0])
    for batch in batches():
        step.replay(batch)
    assert_same_state(plain, planned)


@pytest.mark.parametrize("parameters", [[9, 0, 0], [0, 0, 5], [0, 0]])
def test_a_file_with_a_damaged_collective_is_refused(parameters):
    step = frozen(*network(), *batches()[0], device="reference")
    data = encoding.encoded(step._trace.program())
    next(s for s in data.steps if s.routine == "all_reduce").parameters = tuple(parameters)
    with pytest.raises(FormatError):
        encoding.decoded(data)


def test_host_calls_see_their_own_shapes_where_an_output_is_a_reshape():
    x = Tensor([[3.0, 1.0, 2.0], [5.0, 6.0, 4.0]])
    with Tape(x) as tape:
        doubled = x * 2
        step = tape.freeze([doubled.reshape(3, 2), doubled.argsort(1), *reduced([x.sum()])])
    reshaped, order, total = (each.tolist() for each in step.replay([x]))
    assert (reshaped, order, total) == ([[6, 2], [4, 10], [12, 8]], [[1, 2, 0], [2, 0, 1]], 21)
