"""The fused softmax with cross-entropy."""

import numpy as np
import pytest

from tests.patterns.harness import assert_agree, freeze_with, normal


def loss(_, logits, labels):
    return [logits.cross_entropy(labels)]


def loss_and_gradient(tape, logits, labels):
    mean = logits.cross_entropy(labels)
    return [mean, *tape.gradient(mean, [logits])]


@pytest.mark.parametrize("classes", [3, 32, 107])
@pytest.mark.parametrize(
    ("name", "function"),
    [("softmax-cross-entropy", loss), ("softmax-cross-entropy/gradient", loss_and_gradient)],
)
def test_values(name, function, classes):
    (logits,), labels = normal((5, classes)), np.array([0, classes - 1, -100, 1, 2])
    frozen, reference = freeze_with([name], function, [logits, labels])
    assert_agree(frozen, reference, [logits, labels])
    assert_agree(frozen, reference, [logits * 1e4, labels])
    for row in (0, 2):
        for value in (np.nan, np.inf, -np.inf, 3e38, -3e38):
            spoiled = logits.copy()
            spoiled[row, 1] = value
            assert_agree(frozen, reference, [spoiled, labels])
    with pytest.raises(IndexError, match="out of range"):
        frozen.replay([logits, np.full(5, 10**6)])
