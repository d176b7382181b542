"""The public builder: what its kernels compute under every schedule, and how it refuses misuse."""

import numpy as np
import pytest

import zyxc
from tests.patterns.harness import freeze, normal, patterns_in
from zyxc import DType, Kernel, Tensor
from zyxc.backends.devices import canonical_device
from zyxc.custom.kernel.builder import finished
from zyxc.custom.kernel.compiled import Compiled
from zyxc.kernel.ir.listing import listing, verify

SCHEDULES = [
    {"threads": 1, "unroll": 1, "vectorize": 0},
    {"threads": 3, "unroll": 4, "vectorize": 1},
]


def results(kernel, *arrays):
    """The output under each schedule. A GPU has only one."""
    if canonical_device(None) != "c":
        yield kernel.compile()(*map(Tensor, arrays)).numpy()
        return
    for schedule in SCHEDULES:
        verify(finished(kernel).on_cpu(schedule))
        yield Compiled(finished(kernel), schedule)(*map(Tensor, arrays)).numpy()


def tiled_matmul(rows, depth, columns, tile):
    kernel = Kernel()
    a, b = kernel.input((rows, depth)), kernel.input((depth, columns))
    c = kernel.output((rows, columns))
    a_tile, b_tile = kernel.local((tile, tile)), kernel.local((tile, tile))
    for top, left in kernel.groups(-(-rows // tile), -(-columns // tile)):
        for y, x in kernel.threads(tile, tile):
            row, column = top * tile + y, left * tile + x
            total = kernel.variable(0.0)
            for start in kernel.range(0, depth, tile):
                a_tile[y, x] = b_tile[y, x] = 0.0
                with kernel.when((row < rows) & (start + x < depth)):
                    a_tile[y, x] = a[row, start + x]
                with kernel.when((start + y < depth) & (column < columns)):
                    b_tile[y, x] = b[start + y, column]
                kernel.barrier()
                for step in kernel.range(tile):
                    total.assign(kernel.fma(a_tile[y, step], b_tile[step, x], total))
                kernel.barrier()
            with kernel.when((row < rows) & (column < columns)):
                c[row, column] = total
    return kernel


@pytest.mark.parametrize(
    "sizes", [(32, 48, 16, 16), (37, 29, 45, 20), (3, 2, 5, 1), (41, 9, 50, 33)]
)
@pytest.mark.unsampled
def test_tiled_matmul(compiled, sizes):
    a, b = normal(sizes[:2], sizes[1:3])
    for found in results(tiled_matmul(*sizes), a, b):
        np.testing.assert_allclose(found, a @ b, atol=1e-4)


def test_threads_run_in_lanes():
    kernel = tiled_matmul(32, 32, 32, 16)
    scalar, vector = (listing(finished(kernel).on_cpu(schedule)) for schedule in SCHEDULES)
    assert f"x{kernel.lanes} = fma" in vector and f"x{kernel.lanes} =" not in scalar


@pytest.mark.parametrize("is_unrolled", [False, True])
@pytest.mark.unsampled
def test_tree_reduction(compiled, is_unrolled):
    kernel = Kernel()
    x, sums = kernel.input((5, 1000), DType.I32), kernel.output(5, DType.I32)
    partial = kernel.local(64, DType.I32)
    for row in kernel.groups(5):
        for thread in kernel.threads(64):
            partial[thread] = 0
            for column in kernel.range(thread, 1000, 64):
                partial[thread] += x[row, column]
            for level in range(6) if is_unrolled else kernel.range(6):
                kernel.barrier()
                with kernel.when(thread < (half := 32 >> level)):
                    partial[thread] += partial[(thread + half).clamp(0, 63)]
        sums[row] = partial[0]
    data = np.random.default_rng(0).integers(-99, 99, (5, 1000), np.int32)
    for found in results(kernel, data):
        assert found.tolist() == data.sum(1).tolist()


@pytest.mark.unsampled
def test_every_kind_of_value_survives_a_barrier(compiled):
    kernel = Kernel()
    x, picks, y = kernel.input((6, 3)), kernel.input(6, DType.I64), kernel.output((2, 6, 3))
    shared = kernel.local(6)
    for group in kernel.groups(2):
        for thread in kernel.threads(6):
            vector, pick = x[thread, :] * 2, picks[thread].clamp(0, 5)
            is_positive, count = x[thread, 0] > 0, kernel.variable(1.0)
            shared[thread] = vector.sum()
            with kernel.when(group == 1):
                kernel.barrier()
                count += 1
            kernel.barrier()
            y[group, thread, :] = kernel.where(is_positive, vector, shared[pick]) * count
    (data,), chosen = normal((6, 3)), np.array([5, -4, 9, 2, 2, 0])
    once = np.where(data[:, :1] > 0, 2 * data, 2 * data.sum(1)[chosen.clip(0, 5), None])
    for found in results(kernel, data, chosen):
        np.testing.assert_allclose(found, [once, 2 * once], atol=1e-5)


@pytest.mark.unsampled
def test_operators_agree_with_tensors(compiled):
    def floats(x, y):
        z = (x - y) * 2 / (1.5 + abs(y)) + x.exp() - (x * x + 1).log().sqrt() + x.floor()
        return z + x.sin() * y.cos() + x.tanh().maximum(y.erf()).minimum(0.5) - -x.clamp(-1, 0.5)

    def integers(i, j):
        flags = ((i < j) & (i != 3) | ~(j >= 2) ^ (i == j)).to(DType.I32)
        return i // j * 1000 + i % j * 100 + (~i << 2 >> 1 & 7 | 8) + 7 // j + flags

    x, y = normal((43,), (43,))
    i, j = (np.resize(np.array(v, np.int32), 43) for v in (range(-9, 10), [4, -4, 2, 1, -1]))
    for function, arrays in ((floats, (x, y)), (integers, (i, j))):
        kernel = Kernel()
        inputs = [kernel.input(43, array.dtype) for array in arrays]
        output = kernel.output(43, arrays[0].dtype)
        for _ in kernel.groups(1):
            for at in kernel.threads(43):
                output[42 - at] = function(*(each[at] for each in inputs))
        expected = function(*map(Tensor, arrays)).numpy()[::-1]
        for found in results(kernel, *arrays):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.unsampled
def test_vectors_halves_and_several_outputs(compiled):
    kernel = Kernel()
    x = kernel.input((2, 3), DType.F16)
    flipped, peak = kernel.output((3, 2), DType.BF16), kernel.output(())
    for _ in kernel.groups(1):
        for at, column in enumerate(kernel.transpose([x[0, :], x[1, :]])):
            flipped[at, :] = column + kernel.arange(2).to(DType.F32)
        peak[()] = x[0, :].max()
        with kernel.when(False):
            peak[()] = 7.0
    found = kernel.compile()(Tensor([[-3, -1, -2], [4, 5, 6]], DType.F16))
    assert [each.float().tolist() for each in found] == [[[-3, 5], [-1, 6], [-2, 7]], -1]


@pytest.mark.unsampled
@pytest.mark.parametrize("size", [24, 30_000])
def test_thread_ranges_of_several_sizes_with_work_of_the_group_between(compiled, size):
    kernel = Kernel()
    x, y = kernel.input((3, 24)), kernel.output((3, 4))
    shared = kernel.local(size)
    for row in kernel.groups(3):
        for down, across in kernel.threads(4, 6):
            shared[down * 6 + across] = x[row, down * 6 + across]
        shared[0] += shared[23]
        for part in kernel.threads(4):
            total = kernel.variable(0.0)
            for at in kernel.range(6):
                total += shared[part * 6 + at]
            kernel.barrier()
            shared[part] = total
            kernel.barrier()
            y[row, part] = shared[3 - part] - total
    (data,) = normal((3, 24))
    sums = data.reshape(3, 4, 6).sum(2) + np.outer(data[:, 23], [1, 0, 0, 0])
    for found in results(kernel, data):
        np.testing.assert_allclose(found, sums[:, ::-1] - sums, atol=1e-5)


def test_as_a_pattern_it_is_tuned(empty_cache):
    def build(match, tile):
        (rows, depth), (_, columns) = (each.shape for each in match.inputs)
        return tiled_matmul(rows, depth, columns, tile)

    a, b = arrays = normal((24, 20), (20, 17))
    options = {"space": {"tile": [8, 4]}, "force": True}
    with zyxc.register_pattern("tiled", lambda a, b: a @ b, arrays, build, **options):
        frozen = freeze(lambda _, a, b: [a @ b], arrays, tune=2)
    assert patterns_in(frozen) == ["tiled"]
    assert {"tile", "kernel.vectorize", "kernel.unroll"} <= set(frozen.plan.kernels[0].schedule)
    np.testing.assert_allclose(frozen.replay(arrays)[0].numpy(), a @ b, atol=1e-4)


def test_a_pattern_whose_kernel_has_other_shapes_is_named():
    arrays = normal((4, 4), (4, 4))
    with (
        zyxc.register_pattern(
            "odd", lambda a, b: a @ b, arrays, lambda _: tiled_matmul(4, 5, 4, 2)
        ),
        pytest.raises(zyxc.ZyxcError, match=r"'odd'.*inputs are \(F32\[4, 5\]"),
    ):
        freeze(lambda _, a, b: [a @ b], arrays)


def test_calls_are_checked():
    matmul, x = tiled_matmul(2, 2, 2, 2).compile(), Tensor.eye(2)
    first, second = matmul(x, x), matmul(x * 2, x)
    assert (first.tolist(), second.tolist()) == ([[1, 0], [0, 1]], [[2, 0], [0, 2]])
    with pytest.raises(TypeError, match="takes 2 tensors, got 1"):
        matmul(x)
    with pytest.raises(zyxc.ShapeError, match=r"input 1 is F32\[2, 2\], got F32\[3, 3\]"):
        matmul(x, Tensor.eye(3))
    with pytest.raises(zyxc.DTypeError, match="got F64"):
        matmul(x, x.to(DType.F64))
    with zyxc.Tape(x), pytest.raises(zyxc.TapeError, match="register_pattern"):
        matmul(x, x)


def escaping(kernel, x, y, i):
    total = 0.0
    for j in kernel.range(8):
        total += x[j]
    y[i] = total


def breaking(kernel, x, y, i):
    for _ in kernel.range(8):
        break


def diverging(kernel, x, y, i):
    for thread in kernel.threads(4):
        with kernel.when(thread < 2):
            kernel.barrier()


def racing(kernel, x, y, i):
    total = kernel.variable(0.0)
    for thread in kernel.threads(4):
        total += x[thread]


def guarding_too_little(kernel, x, y, i):
    with kernel.when(i < 7):
        y[i + 2] = 0.0


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (escaping, ValueError, "outside the loop"),
        (breaking, ValueError, "not run to its end"),
        (diverging, ValueError, "every thread of a group must reach"),
        (racing, ValueError, "variable of their whole group"),
        (guarding_too_little, IndexError, "from 2 to 9 may leave axis 0"),
        (lambda k, x, y, i: x[i - 1], IndexError, "from -1 to 6"),
        (lambda k, x, y, i: x[i : i + 2], IndexError, "from 0 to 8"),
        (lambda k, x, y, i: x[0, 0], IndexError, "takes 1 subscripts"),
        (lambda k, x, y, i: x[x[i].to(DType.I64)], IndexError, r"\.clamp"),
        (lambda k, x, y, i: x[0:i], zyxc.ShapeError, "fixed length"),
        (lambda k, x, y, i: x[0:2] + x[0:3], zyxc.ShapeError, "one length"),
        (lambda k, x, y, i: y.__setitem__(i, x[0:2]), zyxc.ShapeError, "does not fit"),
        (lambda k, x, y, i: x.__setitem__(i, 0.0), ValueError, "read-only"),
        (lambda k, x, y, i: x[i] + i, zyxc.DTypeError, "expected F32, got I64"),
        (lambda k, x, y, i: i * 0.5, zyxc.DTypeError, "0.5 is not a value of I64"),
        (lambda k, x, y, i: i / 2, zyxc.DTypeError, "use //"),
        (lambda k, x, y, i: i.exp(), zyxc.DTypeError, "exp is not defined for I64"),
        (lambda k, x, y, i: x[i] + Tensor(1.0), TypeError, "got Tensor"),
        (lambda k, x, y, i: 0 < i < 3, TypeError, "kernel.when"),
        (lambda k, x, y, i: range(i), TypeError, "kernel.range"),
        (lambda k, x, y, i: k.barrier(), ValueError, "inside .*threads"),
        (lambda k, x, y, i: list(k.groups(2)), ValueError, "one loop over groups"),
        (lambda k, x, y, i: Kernel().input(8)[i], ValueError, "outside the .* kernel"),
        (lambda k, x, y, i: k.local((2, -1)), zyxc.ShapeError, "not negative"),
        (lambda k, x, y, i: x[i], ValueError, "nothing is stored in output0"),
    ],
)
def test_misuse(body, error, message):
    kernel = Kernel()
    x, y = kernel.input(8), kernel.output(8)
    with pytest.raises(error, match=message):
        for i in kernel.groups(8):
            body(kernel, x, y, i)
        kernel.compile()
