"""The classifiers that `zyxc train` can train. Each reads one row of pixels for an image."""

import enum
import math
from collections.abc import Callable

from zyxc import Tensor, nn
from zyxc.cli.train.datasets import Dataset
from zyxc.errors import ShapeError

_CHANNELS = (8, 16)


class Model(enum.StrEnum):
    MLP = "mlp"
    CNN = "cnn"


def network(model: Model, dataset: Dataset, hidden: int) -> tuple[nn.Module, str]:
    """The network, and the widths of its layers in words."""
    shape, classes = dataset.image_shape, dataset.classes
    layers: list[Callable[[Tensor], Tensor]] = []
    features, name = math.prod(shape), ""
    if model is Model.CNN:
        if len(shape) != 2:
            raise ShapeError(
                f"--model cnn needs images with rows and columns, but those of {dataset.name} "
                f"have the shape {shape}; use --model mlp"
            )
        layers.append(lambda rows: rows.reshape(-1, 1, *dataset.image_shape))
        for inputs, outputs in zip((1, *_CHANNELS), _CHANNELS, strict=False):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            layers += [convolution, nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
            shape = tuple(math.ceil(side / 2) for side in shape)
            features, name = outputs * math.prod(shape), f"{name}conv{outputs}-"
        layers.append(nn.Flatten())
    layers += [nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers), f"{name}{features}-{hidden}-{classes}"
