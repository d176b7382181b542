"""Tensors that cross between PyTorch and zyxc: their memory, strides, dtypes and lifetimes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.pytorch.harness import assert_like_eager, compiled, no_fallback
from zyxc import DType, FrozenTape, Tensor, ZyxcWarning
from zyxc.pytorch.sharing import DTYPES, to_array, to_torch


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_crosses_both_ways(dtype):
    tensor = torch.tensor([[0, 1], [1, 1]]).to(dtype)
    array = to_array(tensor)
    back = to_torch(array.copy(), DTYPES[dtype])
    assert array.ctypes.data == tensor.data_ptr()
    assert array.dtype == DTYPES[dtype].numpy
    assert back.dtype is dtype and back.tolist() == tensor.tolist()


_VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:4],
    "column": lambda x: x[..., 2],
    "expanded": lambda x: x[:, :1].expand(4, 3, 6),
    "overlapping": lambda x: x.unfold(2, 3, 1),
    "empty": lambda x: x[:, :0],
    "scalar": lambda x: x[1, 2, 3],
}


@pytest.mark.parametrize("view", _VIEWS)
def test_a_strided_input_is_read_in_place_and_the_result_lies_as_in_eager(
    view, native, monkeypatch
):
    x, seen, replay = _VIEWS[view](torch.randn(4, 5, 6)), [], FrozenTape.replay

    def spying(frozen, inputs):
        results = replay(frozen, inputs)
        seen.extend(array.ctypes.data for array in (*inputs, results[0]._node.value))
        return results

    monkeypatch.setattr(FrozenTape, "replay", spying)
    y = compiled(lambda x: x * 2 + 1)(x)
    torch.testing.assert_close(y, x * 2 + 1, check_stride=x.numel() > 0)
    assert not x.numel() or seen == [x.data_ptr(), y.data_ptr()]


def test_a_tensor_that_is_only_flagged_as_negative_or_as_zero(backend):
    doubled = compiled(lambda x: x * 2)
    assert doubled(torch.tensor([1 + 2j, 3 + 4j]).conj().imag).tolist() == [-4, -8]
    x = torch.ones(3, requires_grad=True)
    doubled(x).sgn().sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_results_share_memory_exactly_where_eager_ones_do(backend):
    def function(x):
        y = x + 1
        return y, y.T[1:], x[0], x.clone(), x + 1

    x = torch.zeros(3, 4)
    y, of_y, of_x, copy, again = compiled(function)(x)
    y.fill_(5)
    x.fill_(7)
    values = [each.unique().tolist() for each in (of_y, of_x, copy, again)]
    assert values == [[5], [7], [0], [1]]


def test_inputs_that_are_changed_in_place():
    def function(x, counter):
        counter += 1
        x[:, 1:3] = x[:, :2] * 2
        x[0, ::2] += counter
        x.diagonal().zero_()
        return x.sum()

    found, expected = ([torch.arange(12.0).reshape(3, 4), torch.tensor(4)] for _ in range(2))
    with no_fallback():
        found.append(compiled(function)(*found))
    torch.testing.assert_close(found, [*expected, function(*expected)])


def test_later_calls_leave_results_and_saved_tensors_alone(native):
    weight = torch.full((1024,), 0.5, requires_grad=True)
    function = compiled(lambda x: (x * weight).exp().exp())
    inputs = [torch.full((1024,), value) for value in (0.0, 0.5, 1.0, 1.5, 2.0)]
    results = [function(x) for x in inputs]
    slopes = [torch.autograd.grad(y.sum(), weight)[0] for y in results]
    for x, y, slope in zip(inputs, results, slopes, strict=True):
        torch.testing.assert_close(y, (x / 2).exp().exp())
        torch.testing.assert_close(slope, y * (x / 2).exp() * x)


def _step(model, **options):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.SGD([model.weight], lr=1.0, **options).step()


_CHANGES = [
    _step,
    lambda model: _step(model, fused=True),
    lambda model: model.load_state_dict(nn.Linear(32, 48).state_dict()),
    lambda model: setattr(model.weight, "data", torch.randn(48, 32)),
    lambda model: setattr(model, "weight", nn.Parameter(torch.randn(48, 32))),
    lambda model: model.weight.data.mul_(2),
    lambda model: model.weight.data[3].neg_(),
    lambda model: model.weight.untyped_storage().copy_(torch.randn(48, 32).untyped_storage()),
]


@pytest.mark.parametrize("freezing", [False, True])
def test_weights_are_never_stale(freezing, native):
    model, inputs = nn.Linear(32, 48), [torch.randn(24, 32), torch.randn(16, 32)]
    function = compiled(model, options={"freezing": freezing, "tune": 0}, dynamic=True)
    for change in [lambda model: None, *_CHANGES]:
        with torch.no_grad():
            change(model)
            for x in inputs:  # Each has a plan, and both must see the change.
                torch.testing.assert_close(function(x), model(x), rtol=1e-4, atol=1e-4)


def test_freezing_follows_weights_that_were_made_in_inference_mode(native):
    with torch.inference_mode():
        model, x = nn.Linear(32, 48), torch.randn(24, 32)
        function = compiled(model, options={"freezing": True, "tune": 0})
        function(x)
        model.weight.mul_(2)
        torch.testing.assert_close(function(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_freezing_follows_weights_that_numpy_shares(native):
    model, x = nn.Linear(32, 48), torch.randn(24, 32)
    function = compiled(model, options={"freezing": True, "tune": 0})
    function(x)
    shared = model.weight.detach().numpy()
    for value in (0.5, 2):
        shared.fill(value)
        with pytest.warns(ZyxcWarning, match="share memory with NumPy"):
            torch.testing.assert_close(function(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_freezing_takes_unchanged_weights_once(monkeypatch):
    model, taken, assign = nn.Linear(3, 4), [], Tensor.assign
    function = compiled(model, options={"freezing": True}, dynamic=True)
    monkeypatch.setattr(Tensor, "assign", lambda *both: taken.append(assign(*both)))
    address = model.weight.data_ptr()
    for batch in (2, 5) * 3:  # The first has a plan of its own.
        function(torch.ones(batch, 3))
    assert len(taken) == 2 * 2  # a weight and a bias, for each plan
    assert model.weight.data_ptr() == address


def test_frozen_instances_of_one_class_keep_their_own_weights_on_two_threads(native, plans):
    models, x = [nn.Linear(32, 48) for _ in range(2)], torch.randn(24, 32)
    functions = [compiled(model, options={"freezing": True, "tune": 0}) for model in models]

    @torch.no_grad()
    def count_wrong(model, function, calls=300):
        expected = model(x)
        return sum(not function(x).allclose(expected, atol=1e-4) for _ in range(calls))

    assert list(map(count_wrong, models, functions, (1, 1))) == [0, 0]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(count_wrong, models, functions)) == [0, 0]
    finally:
        sys.setswitchinterval(interval)
    assert len(plans) == 1


def test_freezing_folds_a_batch_norm_once(native, plans):
    model = nn.Sequential(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16)).eval()
    model[1].running_var.uniform_(1, 2)
    with torch.inference_mode():
        assert_like_eager(model, torch.randn(2, 8, 6, 6), options={"freezing": True})
    (plan,) = plans
    assert any("sqrt" in kernel.ops for kernel in plan.setup)
    assert not any("sqrt" in kernel.ops for kernel in plan.kernels)


def test_changing_a_weight_between_forward_and_backward_raises_as_in_eager():
    model = nn.Linear(3, 3)
    loss = compiled(model)(torch.randn(2, 3, requires_grad=True)).sum()
    with torch.no_grad():
        model.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_lie_like_their_parameters_and_accumulate():
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    function, x = compiled(model), torch.randn(2, 3, 5, 5)
    (once,) = torch.autograd.grad(function(x).sum(), model.weight)
    assert once.stride() == model.weight.stride()
    for _ in range(3):
        function(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, once * 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_in_another_float_type(dtype):
    layers = nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.BatchNorm1d(8), nn.Softmax(-1)
    x = torch.randn(16, 6, dtype=dtype, requires_grad=True)
    assert_like_eager(
        nn.Sequential(*layers).to(dtype), x, tolerance=8 * torch.finfo(dtype).eps ** 0.9
    )


def test_autocast(native):
    def function(x, w, labels):
        with torch.autocast("cpu", torch.bfloat16):
            logits = functional.linear(x, w)
            return logits, functional.cross_entropy(logits, labels)

    x, w = torch.randn(5, 8), torch.randn(4, 8, requires_grad=True)
    assert_like_eager(function, x, w, torch.tensor([0, 1, 2, 3, 0]), tolerance=0.03)


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 300.0), (torch.bfloat16, 301.0)])
def test_a_layer_that_turns_autocast_off_has_full_precision_gradients(dtype, large):
    def function(x, weight):
        with torch.autocast("cpu", enabled=False):
            return functional.linear(x, weight)

    weight = torch.ones(1, 2, requires_grad=True)
    with torch.autocast("cpu", dtype):
        loss = compiled(function)(torch.tensor([[large, 2]]), weight).sum()
    (loss * 1024).backward()
    assert weight.grad.tolist() == [[large * 1024, 2048]]


def test_the_default_dtype_is_followed():
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(UserWarning, match=f"div.Tensor .it would give {DType.F32} instead"):
            thirds = compiled(lambda x: x / 3 + torch.arange(0, 0.2, 0.1))(torch.tensor([1, 2]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert thirds.tolist() == [1 / 3, 2 / 3 + 0.1]
