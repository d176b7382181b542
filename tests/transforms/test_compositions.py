"""Transforms of loops and branches, in any order, give what JAX's do."""

import pytest

import zyxc
from tests.transforms import programs
from tests.transforms.programs import (
    FORWARD,
    REVERSE,
    REVERSIBLE,
    WITH_WHILE,
    XS,
    ZYXC,
    W,
    applied,
    arrays_in,
    assert_close,
    jax_names,
)
from zyxc import Tape, Tensor


def transforms_for(program):
    """JAX has no jvp of a custom gradient, and applies its rule only at the first order."""
    if program is programs.own_gradients:
        return [programs.gradient, programs.vmap_of_grad, programs.grad_of_vmap]
    if program is programs.exact_own_gradients:
        return [programs.hessian, programs.grad_of_grad]
    return FORWARD if program in WITH_WHILE else REVERSE + FORWARD


def pairs():
    """The table's diagonal is quick."""
    for row, program in enumerate(REVERSIBLE + WITH_WHILE):
        for column, transform in enumerate(transforms := transforms_for(program)):
            is_quick = column == row % len(transforms)
            yield pytest.param(program, transform, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("program", "transform"), list(pairs()))
def test_eagerly_on_a_tape_and_under_jit(program, transform, monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")
    jax = jax_names()
    theirs, ours = jax.jit(applied(jax, transform, program)), applied(ZYXC, transform, program)
    inputs = [Tensor(W), Tensor(XS)]
    assert_close(ours(*inputs), theirs(W, XS))
    with Tape(*inputs) as tape:
        step = tape.freeze(arrays_in(ours(*inputs)), inputs=inputs)
    assert_close(zyxc.jit(ours)(*inputs), theirs(W, XS))
    assert_close(step.replay([W.T, -XS]), theirs(W.T, -XS))
