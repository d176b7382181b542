"""Losses and distances."""

import numpy as np
import torch

from tests.ops.harness import Row, floats, integers
from zyxc import DType

INF = float("inf")


def second(*shape, **options):
    return floats(*shape, seed=1, **options)


def shares(*shape, seed=0):
    return floats(*shape, low=0.05, high=0.95, seed=seed)


def labels(*shape, classes):
    return integers(*shape, low=0, high=classes)


def loss(name, x, *arguments, constant=(), prepare=lambda x: x, **options):
    """A row whose keywords in `constant` get no gradient, since PyTorch has none for them."""

    def calling(function):
        def call(x, *arguments, **keywords):
            keywords |= {key: keywords[key].detach() for key in constant}
            return function(x)(prepare(x), *arguments, **keywords)

        return call

    call = calling(lambda x: getattr(type(x), name))
    reference = calling(lambda _: getattr(torch.nn.functional, name))
    return Row(name, x, *arguments, call=call, reference=reference, **options)


def ctc(shape, *arguments, **options):
    return loss(
        "ctc_loss", floats(*shape), *arguments, prepare=lambda x: x.log_softmax(-1), **options
    )


CLASSES = [
    Row("cross_entropy", floats(7, 19), labels(7, classes=19), second_order=True),
    Row("cross_entropy", floats(5), np.array(3)),
    Row("cross_entropy", floats(3, 5), np.uint8([4, 0, 1]), reduction="sum"),
    Row("cross_entropy", floats(3, 5), np.array([4, -100, 1])),
    Row("cross_entropy", floats(2, 5), np.array([-100, -100])),
    Row("cross_entropy", floats(0, 5), labels(0, classes=5)),
    Row("cross_entropy", np.float32([[1e30, 0, -INF], [-INF, -7e4, -7e4]]), np.array([0, 1])),
    Row("cross_entropy", floats(3, 5, dtype=DType.BF16), labels(3, classes=5)),
    Row(
        "cross_entropy", floats(2, 3, 5), labels(2, 5, classes=3), ignore_index=1, reduction="none"
    ),
    loss(
        "cross_entropy",
        floats(7, 3),
        labels(7, classes=3),
        weight=shares(3),
        ignore_index=2,
        label_smoothing=0.2,
        constant=["weight"],
    ),
    Row("cross_entropy", floats(3, 5), shares(3, 5), shares(5), label_smoothing=0.1),
    Row("nll_loss", floats(7, 5), labels(7, classes=5), ignore_index=0),
    loss(
        "nll_loss", floats(2, 3, 5), labels(2, 5, classes=3), weight=shares(3), constant=["weight"]
    ),
]

ELEMENTS = [
    Row("mse_loss", floats(3, 5), second(3, 5), second_order=True),
    Row("mse_loss", floats(), second(), reduction="none"),
    Row("mse_loss", floats(0), second(0)),
    Row("mse_loss", floats(3, dtype=DType.F16), second(3), gradients=False),
    Row("l1_loss", np.float32([1, 2, 3]), np.float32([0, 2, 5]), reduction="sum"),
    Row("huber_loss", floats(3, 5), second(3, 5), delta=0.7),
    Row("huber_loss", np.float32([1e30, -INF, 1, 0]), np.zeros(4, "f"), reduction="none"),
    Row("smooth_l1_loss", floats(3, 5), second(3, 5), beta=0.7),
    Row("smooth_l1_loss", floats(5), second(5), beta=0.0),
    Row("binary_cross_entropy", shares(3, 5), shares(3, 5, seed=1)),
    Row(
        "binary_cross_entropy",
        np.float32([0, 0, 1, 1]),
        call=lambda x: x.binary_cross_entropy(x.detach().roll(1), reduction="none"),
        reference=lambda x: torch.nn.BCELoss(reduction="none")(x, x.detach().roll(1)),
    ),
    loss(
        "binary_cross_entropy",
        shares(3, 5),
        shares(3, 5, seed=1),
        weight=shares(5),
        constant=["weight"],
    ),
    Row(
        "binary_cross_entropy_with_logits",
        np.float32([-200, 0, 1, 200]),
        shares(4),
        second_order=True,
    ),
    loss(
        "binary_cross_entropy_with_logits",
        floats(3, 5),
        shares(3, 5),
        weight=shares(3, 1),
        pos_weight=shares(5),
        constant=["weight", "pos_weight"],
    ),
    Row("kl_div", floats(3, 5), shares(3, 5), reduction="batchmean"),
    Row("kl_div", floats(3), np.float32([0, 0.5, 0.5]), gradients=False),
    Row("kl_div", floats(3, 5), second(5), log_target=True, reduction="none"),
]

DISTANCES = [
    Row("cosine_similarity", floats(3, 5), second(1, 5), second_order=True),
    Row("cosine_similarity", np.zeros(3, "f"), second(3), 0, gradients=False),
    Row("pairwise_distance", floats(3, 5), second(5), p=3.0, keepdim=True),
    Row("cosine_embedding_loss", floats(3, 5), second(3, 5), np.array([1, -1, -1]), -0.4),
    Row("triplet_margin_loss", floats(7, 5), second(7, 5), floats(7, 5, seed=2), swap=True),
    Row("triplet_margin_loss", floats(5), second(5), floats(5, seed=2), 3.0, 1, reduction="none"),
]

SEQUENCES = [
    ctc((5, 3, 4), np.array([[1, 1, 2], [3, 0, 0], [2, 3, 0]]), [5, 2, 4], [3, 0, 2]),
    ctc((4, 2, 3), np.array([0, 1, 1, 1]), np.array([4, 4]), np.array([1, 3]), 2, "none", True),
    ctc((3, 4), np.array([1, 2]), (3,), (2,), reduction="sum"),
]

ROWS = CLASSES + ELEMENTS + DISTANCES + SEQUENCES
