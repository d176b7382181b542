"""What becomes of a graph: its plans, its shapes, its draws and the ops that stay in PyTorch."""

import ctypes
import importlib.metadata
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.pytorch.harness import assert_like_eager, compiled, no_fallback, outcome
from tests.tiled.forcing import forced, tiled
from zyxc import FrozenTape, ZyxcWarning, settings
from zyxc.backends.gpu import platforms
from zyxc.pytorch import threads


def _leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_the_backend_is_found_by_its_name(plans):
    assert importlib.metadata.entry_points(group="torch_dynamo_backends", name="zyxc")
    assert torch.compile(lambda x: x * 2, backend="zyxc")(torch.ones(2)).tolist() == [2, 2]
    assert len(plans) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"cpp_wrapper": True}}, "'cpp_wrapper'; zyxc has device, tune"),
        ({"mode": "fastest"}, "mode='fastest'; zyxc has default"),
        ({"options": {"tune": -1}}, "tune is -1"),
        ({"options": {"math": "quick"}}, "quick"),
    ],
)
def test_a_bad_option_is_named(arguments, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **arguments)(torch.ones(2))


@pytest.mark.parametrize(("options", "math"), [({}, "strict"), ({"math": "fast"}, "fast")])
def test_the_math_mode_reaches_both_passes(options, math, monkeypatch):
    modes, replay = [], FrozenTape.replay
    monkeypatch.setattr(
        FrozenTape, "replay", lambda tape, xs: modes.append(tape._options.math) or replay(tape, xs)
    )
    assert_like_eager(torch.sin, _leaf(3), options=options)
    assert modes == [math, math]


def test_an_old_pytorch_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(Exception, match=r"needs PyTorch 2\.11 or later, but this is 2\.9\.1"):
        compiled(lambda x: x + 1)(torch.ones(2))


def test_plans_stay_on_the_cpu_unless_a_gpu_is_asked_for(plans, monkeypatch):
    monkeypatch.delenv("ZYXC_BACKEND")
    monkeypatch.setattr(platforms, "real_gpus", lambda: ["opencl"])
    assert compiled(lambda x: x + 1)(torch.ones(2)).tolist() == [2, 2]
    assert [plan.device for plan in plans] == ["c"]


@pytest.mark.unsampled
def test_a_gpu_that_is_asked_for_gives_eager_results(gpu, plans):
    assert_like_eager(nn.Linear(4, 3), _leaf(4, 5).T)
    assert {plan.device for plan in plans} == {gpu}


@pytest.mark.parametrize("masked", [False, True])
def test_attention_is_tiled_and_keeps_no_scores(masked, native, plans):
    def attend(x, mask):
        q, k, v = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked)

    mask = torch.rand(2, 1, 128, 128) > 0.3 if masked else None
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with forced(), hooks:
        assert_like_eager(attend, _leaf(2, 128, 96), mask)
    assert [len(tiled(plan.kernels)) for plan in plans] == [1, 1]
    assert saved and all(each.numel() < 2 * 2 * 128 * 128 for each in saved)


def test_attention_with_shared_heads_and_its_second_result():
    def attend(q, k, v):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, totals = flash(q, k, v, is_causal=True, scale=0.3)
        return output, totals.detach()

    assert_like_eager(attend, _leaf(2, 4, 5, 8), _leaf(2, 2, 5, 8), _leaf(2, 2, 5, 8))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(reduction):
    def losses(logits, labels, weight):
        scores = logits.log_softmax(1)
        return (
            functional.cross_entropy(logits, labels, weight, ignore_index=1, reduction=reduction),
            functional.cross_entropy(logits[..., 0], labels[:, 0], label_smoothing=0.2),
            functional.nll_loss(scores, labels, reduction=reduction) + scores.mean(),
            functional.nll_loss(logits.log_softmax(2), labels, reduction=reduction),
        )

    assert_like_eager(losses, _leaf(5, 4, 3), torch.randint(4, (5, 3)), torch.rand(4))


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError, match="index 7 is out of range"):
        compiled(nn.Embedding(4, 2))(torch.tensor([1, 7]))


def test_strides_address_memory_as_they_do_in_eager_pytorch():
    def function(x):
        y = x.T * 2
        return y.as_strided((2, 3), (1, 4), 1) + 1, y[1:].as_strided((2, 2), (2, 1)) + 1

    assert_like_eager(function, torch.randn(3, 4))


def test_numbers_that_change_between_calls():
    function = compiled(lambda x, count, factor: x[:count] * factor + count, dynamic=True)
    x = torch.arange(6.0)
    with no_fallback():
        for count, factor in [(2, 0.5), (3, 0.5), (3, 4.0), (2, -1.0)]:
            assert function(x, count, factor).tolist() == (x[:count] * factor + count).tolist()


def test_a_counter_needs_no_plan_for_each_value(plans):
    def function(x, step):
        return (x * step + (step + 1)) * (x < step), x.sum().int() + step

    run, x = compiled(lambda x, step: function(x, step)[0], dynamic=True), torch.arange(20.0)
    for step in range(2, 7):
        torch.testing.assert_close(run(x, step), function(x, step)[0])
    assert len(plans) == 1
    torch.testing.assert_close(compiled(function, dynamic=True)(x, 3), function(x, 3))


def test_a_gradient_op_that_is_given_other_indices_follows_them():
    def function(x, other):
        _, indices = functional.max_pool2d(other, 2, return_indices=True)
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(torch.ones(1, 2, 2), x, [2, 2], [2, 2], [0, 0], [1, 1], False, indices)

    x = torch.randn(1, 4, 4)
    with pytest.warns(ZyxcWarning, match="the results of another call"):
        torch.testing.assert_close(compiled(function)(x, -x), function(x, -x))


def test_draws_are_those_of_eager_pytorch_and_cut_no_plan(plans):
    def noisy(x):
        y = functional.dropout(x.exp(), 0.5) + torch.randn_like(x) * torch.rand(5)
        first, second = torch.empty_like(y).normal_(), torch.empty_like(y).normal_()
        blank = y.detach()
        spread = blank.clone().uniform_() - blank.clone().uniform_()
        return functional.dropout(y * (first - second), 0.2) + spread + torch.randint(9, (4, 5))

    x = _leaf(4, 5)
    assert_like_eager(noisy, x)
    assert len(plans) == 2
    function = compiled(noisy)
    assert not torch.equal(function(x), function(x))


def test_activation_checkpointing_repeats_its_draws(plans):
    def block(x, w):
        return functional.dropout((x @ w).tanh(), 0.5) @ w

    def function(x, w):
        return checkpoint(
            block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False
        )

    assert_like_eager(function, _leaf(4, 6), _leaf(6, 6))
    assert len(plans) == 2


def test_a_custom_gradient_is_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, gradient):
            return -3 * gradient

    assert_like_eager(lambda x: Reversed.apply(x * 4).sin() + x.detach(), _leaf(5))


def test_a_compiled_optimizer():
    weights = [nn.Parameter(torch.arange(4.0)) for _ in range(2)]
    plain, other = (torch.optim.AdamW([weight], lr=0.1).step for weight in weights)
    for weight, step in zip(weights, (plain, compiled(other, fullgraph=False)), strict=True):
        for _ in range(3):
            weight.grad = weight.detach().sin()
            with no_fallback():
                step()
    torch.testing.assert_close(*weights)


def test_unsupported_ops_run_in_pytorch_with_one_warning(plans):
    def function(x, index):
        y = (x.T * 2).exp().lgamma().sin()
        y = y + torch.fft.rfft(y).abs().sum()
        return y.scatter_reduce(0, index, y.detach(), "prod").cos()

    inputs = _leaf(3, 4).abs().detach().requires_grad_(), torch.randint(4, (4, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = compiled(function)
        found, _ = outcome(run, inputs), outcome(run, inputs)
    torch.testing.assert_close(found, outcome(function, inputs), rtol=1e-2, atol=1e-2)
    (message,) = [str(each.message) for each in caught if each.category is ZyxcWarning]
    for listed in ("aten.lgamma", "aten.digamma", "complex64", "reduce='prod'"):
        assert listed in message
    assert "aten.sin" not in message
    assert plans


def test_shapes_that_depend_on_data():
    function = compiled(lambda x: (x[x > 0] * 2).sum() + x.max().item())
    with pytest.warns(ZyxcWarning, match="aten.index.Tensor"):
        assert function(torch.tensor([1.0, -2, 3])).item() == 11
    assert function(torch.tensor([-1.0, -2, -3])).item() == -1


def test_plans_follow_pytorchs_thread_count_and_run_on_its_threads(native, plans, monkeypatch):
    if not threads._openmp_entry() or settings.current().threads < 2:
        pytest.skip("needs OpenMP and two cores")
    pointer, count, teams = ctypes.c_void_p, ctypes.c_uint, []
    prototype = ctypes.CFUNCTYPE(None, pointer, pointer, count, count)
    parallel = prototype(threads._openmp_entry())

    @prototype
    def spying(function, data, size, flags):
        teams.append(size)
        parallel(function, data, size, flags)

    monkeypatch.setattr(threads, "_openmp_entry", lambda: ctypes.cast(spying, pointer).value)
    function = compiled(lambda x, rows: (x @ x).tanh()[rows])
    x, rows, before = torch.randn(256, 256) / 16, torch.arange(256), torch.get_num_threads()
    try:
        for size in (1, 2):
            torch.set_num_threads(size)
            torch.testing.assert_close(function(x, rows), (x @ x).tanh())
        with pytest.raises(IndexError):
            function(x, rows + 1)
    finally:
        torch.set_num_threads(before)
    assert teams == [2, 2]
    assert [max(each.schedule["threads"] for each in plan.kernels) for plan in plans] == [1, 2]


def test_a_seeded_sample_of_pytorchs_own_op_tests():
    # PyTorch's test modules change its global settings, so they get a process of their own.
    command = [sys.executable, "-m", "tests.pytorch.survey", "--ops", "20", "--samples", "1"]
    command += ["--skip", r"^(special|fft|linalg|sparse|signal)\."]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.splitlines()[-1].partition(" compiled")[0]) >= 12
