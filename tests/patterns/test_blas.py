"""OpenBLAS competes for large matrix products."""

import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.availability import unavailable
from tests.patterns.harness import assert_agree, freeze, freeze_with, normal, patterns_in

needs_wheel = pytest.mark.usefixtures("wheel")


@pytest.fixture
def wheel():
    if not importlib.util.find_spec("scipy_openblas32"):
        unavailable("needs scipy-openblas32")


def product(_, a, b):
    return [a @ b]


@needs_wheel
@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        ("blas-matmul", product, [(301, 203), (203, 157)]),
        ("blas-matmul", product, [(3, 1031), (1031, 3001)]),
        ("blas-matmul/left-transposed", lambda _, a, b: [a.T @ b], [(203, 301), (203, 157)]),
        ("blas-matmul/right-transposed", lambda _, a, b: [a.linear(b)], [(157, 203), (301, 203)]),
        ("blas-matmul/linear", lambda _, a, b: [a @ b.T], [(3, 101, 203), (157, 203)]),
    ],
)
def test_values(name, function, shapes):
    arrays = normal(*shapes)
    arrays[0].flat[5], arrays[1].flat[-1] = np.nan, np.inf
    assert_agree(*freeze_with([name], function, arrays), arrays, tolerance=3e-4)


@needs_wheel
def test_it_is_used_only_by_measurement(empty_cache):
    arrays = normal((256, 256), (256, 256))
    assert patterns_in(freeze(product, arrays)) == []
    frozen = freeze(product, arrays, tune=1)
    verdict = re.search("^Pattern blas-matmul: (.*)", frozen.explain(), re.MULTILINE)[1]
    assert frozen.plan.trials and verdict.startswith(("won", "lost"))
    assert "modelled" not in verdict


@needs_wheel
def test_tiny_products_are_refused_and_one_name_disables_every_variant():
    arrays = normal((8, 8), (8, 8))
    assert "blas-matmul" not in freeze(product, arrays).explain()
    explained = freeze(product, arrays, disable=["blas-matmul"]).explain()
    assert "Pattern blas-matmul/linear: disabled" in explained


def test_it_is_absent_without_the_wheel():
    script = """
import sys
sys.modules["scipy_openblas32"] = None
from zyxc.plan.patterns import registry
print(*(entry.name for entry in registry.active_patterns()))
"""
    command = [sys.executable, "-W", "error", "-c", script]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "softmax-cross-entropy" in names and not any(x.startswith("blas") for x in names.split())
