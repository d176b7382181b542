"""What is raced: a model, its sizes, and seeded weights and data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from bench import models
from bench.layers import Sketch

LEARNING_RATE = 1e-3
# No odd size is a multiple of any vector width. Tiny sizes are for testing the benchmark itself.
SCALES = ("standard", "odd", "tiny")
# At the scale "gpu", how these differ from their standard sizes. `gpt` is then GPT-2 small.
GPU_SIZES = {
    "gpt": {
        "tokens": 1024,
        "width": 768,
        "heads": 12,
        "hidden": 3072,
        "depth": 12,
        "classes": 50257,
    },
    "resnet50": {"batch": 64},
    "matmul": {"rows": 4096, "inner": 4096, "columns": 4096},
    "attention-training": {"batch": 4, "heads": 16, "classes": 1024},
}
# With a single batch the loss would soon be zero, and the gradients subnormal.
_TRAINING_BATCHES = 16
TOLERANCE = 2e-4  # between contenders, as a share of the largest magnitude in a result


@dataclass(frozen=True)
class Workload:
    """`draw(random, size)` gives one batch: the model's inputs, then labels if it trains."""

    model: Callable
    draw: Callable
    trains: bool
    sizes: dict[str, tuple]  # each at every one of SCALES
    tolerance: float = TOLERANCE


def _features(*axes):
    def draw(random, size):
        shape = [getattr(size, axis) for axis in axes]
        return [random.standard_normal(shape, np.float32)]

    return draw


def _tokens(random, size):
    return [random.integers(size.classes, size=(size.batch, size.tokens))]


def _tokens_and_rotations(random, size):
    angles = np.arange(size.tokens)[:, None, None] * 1e4 ** -(np.arange(size.pairs) / size.pairs)
    return [*_tokens(random, size), *(f(angles).astype(np.float32) for f in (np.cos, np.sin))]


def _matrices(random, size):
    return _features("rows", "inner")(random, size) + _features("inner", "columns")(random, size)


def _attention_operands(random, size):
    return [
        random.standard_normal((size.batch, size.tokens, size.width), np.float32) for _ in "qkv"
    ]


_ATTENTION_SIZES = {"batch": (1, 1, 1), "tokens": (4096, 4093, 5), "heads": (4, 3, 2)}
_MOBILENET_SIZES = {
    "colours": (3, 3, 3),
    "stem": (32, 31, 3),
    "depths": ((1, 2, 3, 4, 3, 3, 1), (1, 2, 3, 4, 3, 3, 1), (1, 2)),
    "channels": ((16, 24, 32, 64, 96, 160, 320), (17, 23, 31, 67, 97, 157, 317), (2, 3)),
    "expansion": (6, 5, 2),
    "top": (1280, 1279, 7),
    "classes": (1000, 1001, 3),
}
_images = _features("batch", "colours", "side", "side")

WORKLOADS = {
    "mlp": Workload(
        models.mlp,
        _features("batch", "inputs"),
        trains=True,
        sizes={
            "batch": (64, 61, 5),
            "inputs": (784, 787, 7),
            "hidden": (128, 131, 9),
            "classes": (10, 11, 3),
        },
    ),
    "cnn": Workload(
        models.cnn,
        _images,
        trains=True,
        sizes={
            "batch": (64, 61, 3),
            "colours": (1, 1, 1),
            "side": (28, 31, 9),
            "channels": ((32, 64), (31, 67), (3, 5)),
            "classes": (10, 11, 3),
        },
    ),
    "lstm": Workload(
        models.lstm,
        _features("batch", "steps", "inputs"),
        trains=True,
        sizes={
            "batch": (32, 31, 2),
            "steps": (32, 33, 3),
            "inputs": (64, 67, 5),
            "hidden": (128, 131, 7),
            "classes": (10, 11, 3),
        },
    ),
    "gpt": Workload(
        models.gpt,
        _tokens,
        trains=True,
        sizes={
            "batch": (8, 7, 2),
            "tokens": (128, 131, 5),
            "width": (128, 129, 6),
            "heads": (4, 3, 2),
            "hidden": (512, 515, 11),
            "depth": (4, 4, 1),
            "classes": (256, 251, 13),
        },
    ),
    "lm": Workload(
        models.lm,
        _tokens_and_rotations,
        trains=True,
        sizes={
            "batch": (1, 1, 2),
            "tokens": (512, 509, 5),
            "heads": (8, 7, 2),
            "pairs": (32, 37, 3),  # of features in a head
            "hidden": (1376, 1373, 11),
            "depth": (4, 4, 1),
            "classes": (32000, 32003, 13),
        },
    ),
    "ode": Workload(
        models.ode,
        _features("batch", "classes"),
        trains=True,
        sizes={
            "batch": (16, 17, 3),
            "steps": (500, 499, 2),
            "hidden": (32, 31, 5),
            "classes": (2, 3, 2),
        },
    ),
    "bert": Workload(
        models.bert,
        _tokens,
        trains=False,
        sizes={
            "batch": (1, 1, 1),
            "tokens": (128, 131, 5),
            "width": (768, 759, 6),
            "heads": (12, 11, 2),
            "hidden": (3072, 3067, 11),
            "depth": (12, 12, 1),
            "classes": (30522, 30523, 13),
        },
    ),
    "resnet50": Workload(
        models.resnet,
        _images,
        trains=False,
        sizes={
            "batch": (1, 1, 1),
            "colours": (3, 3, 3),
            "side": (224, 225, 19),
            "depths": ((3, 4, 6, 3), (3, 4, 6, 3), (2, 1)),
            "narrow": ((64, 128, 256, 512), (61, 127, 251, 509), (3, 5)),
            "wide": ((256, 512, 1024, 2048), (251, 509, 1021, 2039), (7, 9)),
            "classes": (1000, 1001, 3),
        },
    ),
    "mobilenet": Workload(
        models.mobilenet,
        _images,
        trains=False,
        sizes={**_MOBILENET_SIZES, "batch": (1, 1, 1), "side": (224, 225, 9)},
    ),
    "mobilenet-training": Workload(
        functools.partial(models.mobilenet, batch_norm=True),
        _images,
        trains=True,
        sizes={**_MOBILENET_SIZES, "batch": (16, 15, 3), "side": (64, 67, 9)},
        # Adam amplifies rounding in this model: F32's third loss can be 3e-3 from F64's.
        tolerance=0.02,
    ),
    "attention": Workload(
        models.attention,
        _attention_operands,
        trains=False,
        sizes={**_ATTENTION_SIZES, "width": (256, 195, 6)},
    ),
    "attention-training": Workload(
        models.trained_attention,
        _features("batch", "tokens", "classes"),
        trains=True,
        sizes={**_ATTENTION_SIZES, "classes": (256, 195, 6)},
    ),
    "matmul": Workload(
        models.matmul,
        _matrices,
        trains=False,
        sizes={"rows": (1024, 1021, 5), "inner": (1024, 1019, 7), "columns": (1024, 1031, 3)},
    ),
    "dispatch": Workload(
        models.increment, _features("length"), trains=False, sizes={"length": (1, 1, 1)}
    ),
}


class Problem:
    """A workload at one scale."""

    def __init__(self, name, scale):
        self.name, self.scale = name, scale
        self._workload = workload = WORKLOADS[name]
        self.trains, self.tolerance = workload.trains, workload.tolerance
        column = SCALES.index(scale) if scale in SCALES else 0
        sizes = {key: row[column] for key, row in workload.sizes.items()}
        self.size = SimpleNamespace(**sizes | (GPU_SIZES.get(name, {}) if scale == "gpu" else {}))

    def output(self, layers, *batch):
        """The loss of a training workload, or else the model's output."""
        if not self.trains:
            return self._workload.model(layers, self.size, *batch)
        *inputs, labels = batch
        logits = self._workload.model(layers, self.size, *inputs)
        return layers.cross_entropy(logits.reshape(-1, self.size.classes), labels)

    def batches(self):
        random = np.random.default_rng(1)
        count = _TRAINING_BATCHES if self.trains and self.scale != "gpu" else 2
        batches = [self._workload.draw(random, self.size) for _ in range(count)]
        if self.trains:
            predictions = self.size.batch * getattr(self.size, "tokens", 1)
            for batch in batches:
                batch.append(random.integers(self.size.classes, size=predictions))
        return batches

    def sketch(self):
        """The weights by name, in PyTorch's layouts, and the FLOP of one step."""
        random = np.random.default_rng(0)
        inputs = self._workload.draw(random, self.size)
        sketch = Sketch(random, inputs)
        self._workload.model(sketch, self.size, *inputs)
        return sketch.weights, sketch.forward_flops + self.trains * sketch.backward_flops
