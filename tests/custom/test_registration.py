import numpy as np
import pytest

import zyxc
from tests.custom.kernels import freeze, normal, register, swiglu, used, verdict
from zyxc import Tensor

INPUTS = (2, 8), (2, 8)


def test_a_pattern_is_in_force_until_it_is_removed():
    handle = register(force=True)
    frozen = freeze(swiglu, inputs := normal(*INPUTS))
    handle.remove()
    handle.remove()
    assert used(frozen) == ["swiglu"]
    np.testing.assert_allclose(frozen.replay(inputs)[0], swiglu(*inputs), atol=1e-6)
    assert "swiglu" not in freeze(swiglu, inputs).explain()
    with pytest.raises(zyxc.SettingError, match="swiglu"):
        freeze(swiglu, inputs, disable=["swiglu"])


@pytest.mark.parametrize(
    ("registration", "options", "expected"),
    [
        ({}, {"disable": ["swiglu"]}, "disabled"),
        ({"backend": "cuda"}, {}, "skipped, since it is for the cuda backend and this is c"),
        ({}, {"device": "reference"}, "skipped, since the reference backend runs no kernels"),
        ({"when": lambda match: False}, {}, "refused by `when` at F32[2, 8], F32[2, 8]"),
        ({"reference": lambda a, b: a.sin().cos() - b}, {}, "no match"),
    ],
)
def test_explain_says_why_a_pattern_was_left_out(registration, options, expected):
    with register(force=expected != "no match", **registration):
        frozen = freeze(swiglu, normal(*INPUTS), **options)
    assert (used(frozen), verdict(frozen)) == ([], expected)


def test_registering_leaves_an_open_tape_alone():
    inputs = normal(*INPUTS)
    with zyxc.Tape(inputs) as tape:
        result = swiglu(*inputs)
        with register(force=True):
            assert used(tape.freeze([result])) == ["swiglu"]


def test_a_name_is_taken_once():
    with register(), pytest.raises(ValueError, match="already a pattern named 'swiglu'"):
        register()


def test_a_users_pattern_hides_a_built_in_one_until_it_is_removed():
    with register("softmax-cross-entropy", force=True):
        assert used(freeze(swiglu, normal(*INPUTS))) == ["softmax-cross-entropy"]
    assert "softmax-cross-entropy" not in freeze(swiglu, normal(*INPUTS)).explain()
    explained = freeze(swiglu, normal(*INPUTS), disable=["softmax-cross-entropy"]).explain()
    assert "Pattern softmax-cross-entropy: disabled" in explained


WEIGHT = Tensor([2.0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "two words"}, ValueError, "cannot name"),
        ({"backend": "tpu"}, zyxc.BackendError, "'tpu'"),
        ({"kernel": zyxc.Source("")}, TypeError, "function as `kernel`"),
        ({"space": {"unroll": []}}, ValueError, "one or more"),
        ({"space": {"unroll": 4}}, ValueError, "one or more"),
        ({"space": {"unroll": [object()]}}, ValueError, "numbers, strings"),
        ({"example": Tensor([1.0])}, zyxc.DTypeError, "give a list"),
        ({"example": [Tensor([1.0]), "mean"]}, zyxc.DTypeError, "only tensors and floats"),
        ({"example": [Tensor.ones(2), Tensor.ones(3)]}, zyxc.ShapeError, "tracing 'swiglu'"),
        ({"reference": lambda a, b: 1.0}, zyxc.DTypeError, "must return a tensor"),
        ({"reference": lambda a, b: a * b * WEIGHT}, ValueError, "as an argument"),
        ({"reference": lambda a, b: a.assign(b)}, ValueError, "assigns a tensor"),
        ({"reference": lambda a, b: a * b.sum().item()}, ValueError, "reads a value"),
    ],
)
def test_a_bad_registration_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        register(**arguments)
