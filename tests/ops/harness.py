"""Rows of the op tables, and running one in zyxc and in PyTorch.

Each `tests/ops/table_*.py` has a list `ROWS`. A row names an op and gives its arguments, where
every NumPy array, in a list or tuple too, becomes a tensor:

    Row("sum", floats(3, 5), dim=1)                   # x.sum(dim=1), or else F.sum(x, dim=1)
    Row("linalg.det", floats(3, 3))                   # zyxc.linalg.det and torch.linalg.det
    Row("max", floats(3), 0, reference=lambda x, dim: x.max(dim).values)
    Row("__getitem__", floats(3), call=lambda x: x[1:])

`test_table.py` compares results, dtypes, and the gradient for every float array.
"""

import functools
import importlib
import inspect
import os
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch

import zyxc
from zyxc import DType, Tensor

TOLERANCES = {DType.F16: 2e-3, DType.BF16: 1.6e-2, DType.F32: 2e-5, DType.F64: 1e-11}


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def floats(*shape, low=-2.0, high=2.0, dtype=DType.F32, seed=0):
    """The same arguments give the same values, so give a second operand another `seed`."""
    return np.asarray(_generator(shape, seed).uniform(low, high, shape)).astype(dtype.numpy)


def integers(*shape, low=-9, high=10, dtype=DType.I64, seed=0):
    return np.asarray(_generator(shape, seed).integers(low, high, shape)).astype(dtype.numpy)


def flags(*shape, seed=0):
    return np.asarray(_generator(shape, seed).random(shape) < 0.5)


def words(text):
    return text.split()


class Row:
    """One call of one op.

    call, reference: what to run in zyxc and in PyTorch. `reference` defaults to `call`.
    gradients: whether to compare them too.
    second_order: whether to also compare the gradients of the gradients.
    frozen: False for an op that reads values, which `freeze` must then refuse.
    tolerance: relative and absolute; by default that of each result's dtype.
    signed_zeros: whether results must tell 0.0 from -0.0 as PyTorch's do.
    """

    def __init__(
        self,
        op,
        /,
        *arguments,
        call=None,
        reference=None,
        gradients=True,
        second_order=False,
        frozen=True,
        tolerance=None,
        signed_zeros=False,
        **keywords,
    ):
        self.op, self.arguments, self.keywords = op, arguments, keywords
        self.call = call or functools.partial(_call_by_name, zyxc, op)
        self.reference = reference or call or functools.partial(_call_by_name, torch, op)
        self.orders = 2 if second_order else int(gradients)
        self.frozen, self.tolerance, self.signed_zeros = frozen, tolerance, signed_zeros
        self.arrays = []
        self._mapped(self.arrays.append)

    def __repr__(self):
        arguments, keywords = self._mapped(lambda array: f"{array.dtype}{list(array.shape)}")
        parts = [*arguments, *(f"{name}={value}" for name, value in keywords.items())]
        return f"{self.op}({', '.join(map(str, parts))})".replace("'", "")

    def _mapped(self, on_array, on_dtype=lambda dtype: dtype):
        def convert(value):
            if isinstance(value, np.ndarray):
                return on_array(value)
            if type(value) in (list, tuple):
                return type(value)(map(convert, value))
            return on_dtype(value) if isinstance(value, DType) else value

        return convert(self.arguments), {key: convert(it) for key, it in self.keywords.items()}

    def _sources(self, tensors):
        pairs = zip(tensors, self.arrays, strict=True)
        return [tensor for tensor, array in pairs if self.orders and _is_float(array)]

    def called(self, *tensors):
        """The results, for one tensor in place of each array."""
        remaining = iter(tensors)
        arguments, keywords = self._mapped(lambda _: next(remaining))
        return _flattened(self.call(*arguments, **keywords), Tensor)

    def traced(self, tape, tensors):
        """The results and then the gradients."""
        found = latest = self.called(*tensors)
        for _ in range(self.orders if self._sources(tensors) else 0):
            terms = [
                (result * Tensor(_weights(result.shape, at), result.dtype)).sum()
                for at, result in enumerate(latest)
                if result.dtype.is_float
            ]
            latest = (
                tape.gradient(sum(terms[1:], terms[0]), self._sources(tensors)) if terms else []
            )
            found = found + latest
        return found

    @functools.cached_property
    def expected(self):
        """What `traced` should come to, as arrays, and how many of those are results."""
        tensors = list(map(to_torch, self.arrays))
        sources = [source.requires_grad_() for source in self._sources(tensors)]
        remaining = iter(tensors)
        arguments, keywords = self._mapped(lambda _: next(remaining), torch_dtype)
        with warnings.catch_warnings(action="ignore"):
            results = _flattened(self.reference(*arguments, **keywords), torch.as_tensor)
        found = latest = results
        for _ in range(self.orders if sources else 0):
            terms = [
                (result * torch.tensor(_weights(result.shape, at), dtype=result.dtype)).sum()
                for at, result in enumerate(latest)
                if result.is_floating_point()
            ]
            latest = _torch_gradients(sum(terms), sources) if terms else []
            found = found + latest
        return list(map(from_torch, found)), len(results)

    def check(self, tensors):
        expected, result_count = self.expected
        assert len(tensors) == len(expected)
        for at, (tensor, wanted) in enumerate(zip(tensors, expected, strict=True)):
            is_result = at < result_count
            role = f"result {at}" if is_result else f"gradient {at - result_count}"
            assert (tensor.shape, tensor.dtype.numpy) == (wanted.shape, wanted.dtype), role
            found = tensor.numpy()
            if not tensor.dtype.is_float:
                np.testing.assert_array_equal(found, wanted, err_msg=role)
                continue
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            tolerance = TOLERANCES[tensor.dtype] if self.tolerance is None else self.tolerance
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=role)
            if self.signed_zeros and is_result:
                zeros = wanted == 0
                np.testing.assert_array_equal(
                    np.signbit(found) & zeros, np.signbit(wanted) & zeros, f"signs of {role}"
                )


def _is_float(array):
    return "float" in array.dtype.name


def _weights(shape, seed):
    """Uneven weights for a result, so that a gradient in the wrong place shows."""
    return (_generator(seed).integers(4, 13, tuple(shape)) / 8).tolist() if 0 not in shape else 1.0


def _flattened(results, as_tensor):
    if isinstance(results, tuple | list):
        return [tensor for part in results for tensor in _flattened(part, as_tensor)]
    return [results if isinstance(results, Tensor | torch.Tensor) else as_tensor(results)]


def _torch_gradients(target, sources):
    if not target.requires_grad:
        return list(map(torch.zeros_like, sources))
    return list(torch.autograd.grad(target, sources, create_graph=True, materialize_grads=True))


def _call_by_name(library, op, /, *arguments, **keywords):
    if op.startswith("linalg."):
        return getattr(library.linalg, op.removeprefix("linalg."))(*arguments, **keywords)
    if library is zyxc:
        member = inspect.getattr_static(Tensor, op, None)
        if member is None or isinstance(member, staticmethod):
            return getattr(Tensor if member else zyxc, op)(*arguments, **keywords)
    elif not hasattr(torch.Tensor, op):
        owner = torch.nn.functional if hasattr(torch.nn.functional, op) else torch
        return getattr(owner, op)(*arguments, **keywords)
    member = getattr(arguments[0], op)
    return member(*arguments[1:], **keywords) if callable(member) else member


def torch_dtype(dtype):
    return getattr(torch, dtype.value)


def to_torch(array):
    if array.dtype == DType.BF16.numpy:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def from_torch(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(DType.BF16.numpy)
    return tensor.detach().numpy()


def tables():
    """The rows of every table, by the table's name."""
    names = sorted(path.stem for path in Path(__file__).parent.glob("table_*.py"))
    return {
        name.removeprefix("table_"): importlib.import_module(f"tests.ops.{name}").ROWS
        for name in names
    }


def run_eagerly(row):
    tensors = list(map(Tensor, row.arrays))
    with zyxc.Tape() as tape:
        return row.traced(tape, tensors)


def run_frozen(rows):
    """Each row's results from one replay of one tape that holds them all."""
    inputs = [list(map(Tensor, row.arrays)) for row in rows]
    every_input = [tensor for tensors in inputs for tensor in tensors]
    with zyxc.Tape() as tape:
        outputs = [row.traced(tape, tensors) for row, tensors in zip(rows, inputs, strict=True)]
        step = tape.freeze(outputs, inputs=every_input)
    replayed = iter(step.replay(every_input))
    return [[next(replayed) for _ in tensors] for tensors in outputs]


@functools.lru_cache(maxsize=1)
def _replayed(batch, device):
    """The results by row, or the error if some row breaks the tape. `device` is only a key."""
    try:
        return dict(zip(batch, run_frozen(batch), strict=True))
    except Exception as error:
        return error


def check_frozen(row, batch):
    """Freezing has a fixed cost, so the rows of `batch` share a tape unless one breaks it."""
    results = _replayed(batch, os.environ["ZYXC_BACKEND"])
    if not isinstance(results, Exception):
        row.check(results[row])
        return
    row.check(run_frozen([row])[0])
    # A fault that only the whole batch shows is reported once, on its first row.
    if row is batch[0]:
        raise AssertionError("this row passes alone, but its batch failed") from results
