"""cuBLAS as a pattern, on the emulator's copy of it and on the real one."""

import numpy as np
import pytest

from tests.availability import unavailable
from tests.patterns.harness import assert_agree, forced, freeze, freeze_with, normal, patterns_in
from zyxc.plan import registry
from zyxc.rewrites import cublas


@pytest.fixture
def with_cublas(cuda, request, monkeypatch):
    """Gives the emulator's cuBLAS, which takes products of any size, or None on a real GPU."""
    if cuda:
        if not cublas._library():
            unavailable("needs nvidia-cublas")
        yield None
        return
    library = request.getfixturevalue("emulated").cublas
    before = registry.in_force()
    monkeypatch.setattr(cublas, "_library", lambda: library.path)
    monkeypatch.setattr(cublas, "is_worth_a_call", lambda match: True)
    cublas.register()
    yield library
    for entry in registry.in_force():
        if entry not in before:
            registry.remove(entry)


def test_cublas(with_cublas, monkeypatch):
    m, k, n = (13, 7, 5) if with_cublas else (301, 203, 157)
    for variant, function, shapes in (
        ("", lambda _, a, b: [(a @ b).relu()], [(m, k), (k, n)]),
        ("/left-transposed", lambda _, a, b: [a.T @ b], [(k, m), (k, n)]),
        ("/right-transposed", lambda _, a, b: [a.linear(b)], [(m, k), (n, k)]),
        ("/linear", lambda _, a, b: [a @ b.T], [(3, m, k), (n, k)]),
    ):
        arrays = normal(*shapes)
        step, reference = freeze_with([f"cublas-matmul{variant}"], function, arrays)
        earlier = step.replay(arrays)  # It is held, so the next result has another address.
        if with_cublas and variant == "/linear":  # The graph cannot be updated to this.
            monkeypatch.setattr(with_cublas, "steps", 2)
        assert_agree(step, reference, [-arrays[0], arrays[1]], tolerance=1e-4)  # TF32 would miss.
        np.testing.assert_allclose(earlier[0], reference.replay(arrays)[0], atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_cublas_takes_narrow_operands(with_cublas, precision):
    def layer(tape, x, weight):
        y = x.linear(weight)
        return [y, *tape.gradient(y * y, [x, weight])]

    arrays = normal((13, 5), (7, 5)) if with_cublas else normal((304, 160), (208, 160))
    arrays = [np.round(each / 2) for each in arrays]  # No sum is rounded, in whatever order.
    variants = ("", "/left-transposed", "/right-transposed")
    names = [f"cublas-matmul{variant}/{precision}" for variant in variants]
    with forced(*names):
        step = freeze(layer, arrays, precision=precision)
    assert patterns_in(step) == sorted(names), step.explain()
    assert_agree(step, freeze(layer, arrays, precision=precision, device="reference"), arrays)
