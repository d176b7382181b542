"""Kernels in TT-Lang give the interpreter's values, and the host runs what they cannot take."""

import random

import numpy as np
import pytest
import torch

import zyxc
from tests import devices
from tests.kernel import fused_ops
from tests.kernel.checking import executable_of, faults_among
from tests.patterns.harness import assert_agree, freeze, normal
from zyxc import DType, Tape, Tensor, nn, optim, settings
from zyxc.backends.devices import backend_for
from zyxc.cli.train import datasets
from zyxc.cli.train.command import network
from zyxc.graph import build
from zyxc.graph.ops import Op
from zyxc.graph.program import Program
from zyxc.kernel.generator import Allowed
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.kernel.ttlang.emitter import OPERATIONS, Frame
from zyxc.plan.cache import first_use
from zyxc.tune.verify.probes import probes

DEVICE = "tenstorrent"


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    return backend_for(devices.use(DEVICE, monkeypatch), settings.current())


def devices_of(step, op):
    return {kernel.device for kernel in step.plan.kernels if op in kernel.ops}


def agreeing(function, arrays, **options):
    step = freeze(function, arrays, **options)
    assert_agree(step, freeze(function, arrays, device="reference"), arrays)
    return step


def test_the_demos_network_trains_with_its_products_there():
    dataset = datasets.digits()
    order = np.random.default_rng(0).permutation(len(dataset.training))[:640].reshape(10, 64)
    batches = [[dataset.training.images[at], dataset.training.labels[at]] for at in order]

    def trained(device):
        zyxc.manual_seed(0)
        model, optimizer = network("mlp", dataset, 128)[0], optim.Adam(learning_rate=1e-3)
        inputs = images, labels = [Tensor(each, device="c") for each in batches[0]]
        with Tape(model) as tape:
            loss = model(images).cross_entropy(labels)
            optimizer.update(model, tape.gradient(loss, model))
            step = tape.freeze([loss], inputs, device=device)
        return step, [step.replay(batch)[0].item() for batch in batches]

    (step, losses), (_, expected) = trained(DEVICE), trained("reference")
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert losses[-1] < 0.9 * losses[0] and devices_of(step, "contract") == {DEVICE}
    assert "tenstorrent cannot take: I32, I64" in step.explain()


def test_opening_it_leaves_pytorchs_dtypes_alone():
    assert (torch.bfloat16.itemsize, torch.float16.itemsize) == (2, 2)


def test_random_schedules(backend, request):
    kernels = []
    for seed in range(4 if request.config.getoption("--unsampled") else 1):
        for name in fused_ops.CASES:
            chance = random.Random(f"{name} {seed}")
            fused_op = fused_ops.fused_op_of(name, chance if chance.random() < 0.4 else None)
            (generator,) = backend.generators(fused_op, Allowed())
            if generator.is_applicable:
                schedule = fused_ops.random_schedule(generator.template, chance)
                executable = executable_of(backend, fused_op, generator.kernel(schedule))
                kernels.append((f"{name} under {schedule}", fused_op, executable))
    assert len(kernels) >= 15 and faults_among(kernels, backend, is_strict=True) == []


@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.name)
def test_every_operation(backend, op):
    dtype = DType.Bool if op in (Op.AND, Op.OR, Op.XOR) else DType.F32
    inputs = x, y = [build.placeholder(slot, (5, 37), dtype) for slot in range(2)]
    if op is Op.WHERE:
        result = build.where(build.cast(x, DType.Bool), y, 0.1)
    else:
        result = x.apply(op, *[y] * ("{1}" in OPERATIONS[op]))
    fused_op = FusedOp(Program.capture(inputs, [result]), ((0, 1),) * 3)
    (generator,) = backend.generators(fused_op, Allowed())
    executable = executable_of(backend, fused_op, generator.kernel(generator.template.default))
    assert faults_among([(op.name, fused_op, executable)], backend, is_strict=True) == []


def test_padding_stays_out_of_sums_maxima_and_products():
    def function(_, x, y):
        return [(-x.abs() - 1).amax(1), (x + 2).sum(0), x.exp() @ (y.cos() + 1)]

    step = agreeing(function, normal((35, 45), (45, 7)))
    assert devices_of(step, "reduce") == devices_of(step, "contract") == {DEVICE}


def test_a_reduction_over_one_element(backend):
    x = build.placeholder(0, (3, 1), DType.F32)
    program = Program.capture([x], [build.reduce(x, combine, [1]) for combine in (Op.MAX, Op.ADD)])
    (generator,) = backend.generators(fused_op := FusedOp(program, ((0, 1), (0,), (0,))), Allowed())
    executable = executable_of(backend, fused_op, generator.kernel(generator.template.default))
    assert faults_among([("one", fused_op, executable)], backend, is_strict=True) == []


def test_the_host_runs_the_rest_and_explain_says_why():
    step = agreeing(lambda _, x, y: [(x @ y).cumsum(1).erf() @ y], normal((40, 33), (33, 33)))
    assert step.plan.device == "c+tenstorrent" and devices_of(step, "contract") == {DEVICE}
    assert devices_of(step, "scan") == devices_of(step, "erf") == {"c"}
    assert "others. tenstorrent cannot take: " in step.explain() and "a scan" in step.explain()


def test_a_weight_that_only_the_host_can_prepare():
    weight = Tensor(normal((33, 20))[0]).realize()
    agreeing(lambda _, x: [x @ weight.erf(), x @ weight.exp()], normal((40, 33)))


def test_a_loop_runs_on_the_host_with_a_warning():
    def function(_, x):
        return [zyxc.scan(lambda total, row: (total + row, total), x[0], x)[0]]

    with pytest.warns(zyxc.ZyxcWarning, match="runs on c and not on tenstorrent.*a loop"):
        assert agreeing(function, normal((20, 8))).plan.device == "c"


def test_sizes_that_vary():
    layer = nn.Linear(8, 4)
    predict = zyxc.jit(lambda x: layer(x).relu().sum(0))
    weight, bias = layer.weight.numpy(), layer.bias.numpy()
    for (x,) in (normal((rows, 8)) for rows in (3, 5, 9, 2)):
        expected = np.maximum(x @ weight.T + bias, 0).sum(0)
        np.testing.assert_allclose(predict(Tensor(x)).numpy(), expected, atol=1e-5)


def test_auto_leaves_a_slow_device_out():
    step = agreeing(lambda _, x, y: [x @ y], normal((40, 33), (33, 50)), device="auto", tune=5)
    assert step.plan.device == "c"


def test_every_template_is_tried_at_first_use(backend):
    assert len(list(probes(backend, {}))) == 3
    assert first_use.left_out(DEVICE, settings.current()) == {}


def test_a_faulty_template_leaves_its_work_to_the_host(empty_cache, monkeypatch):
    monkeypatch.setattr(Frame, "masked", lambda self, value, side, bits: self.value(value))
    with pytest.warns(zyxc.ZyxcWarning, match="ttlang-reduction is left out.*wrong values"):
        step = agreeing(lambda _, x: [(-x.abs()).amax(1)], normal((35, 45)))
    assert devices_of(step, "reduce") == {"c"}
