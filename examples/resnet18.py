"""ResNet-18 classifying images, from the weights that timm publishes."""

import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import zyxc
from zyxc import Tensor, nn

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.published import config_of, file_of, library

MODEL = "timm/resnet18.a1_in1k"
NAMES_ITS_CLASSES = "microsoft/resnet-50"  # It has the same 1,000, and timm publishes no names.


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = _convolution(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        self.conv1, self.bn1 = _convolution(3, width, 7, 2), nn.BatchNorm2d(width)
        self.layer1 = nn.Sequential(Block(width, width), Block(width, width))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(size, 2 * size, 2), Block(2 * size, 2 * size))
            for size in (width, 2 * width, 4 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.bn1(self.conv1(images)).relu().max_pool2d(3, 2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def load(model: str) -> ResNet18:
    config = config_of(model)
    if (found := config.get("architecture")) != "resnet18":
        raise SystemExit(f"{model} has the architecture {found!r}; this example needs 'resnet18'")
    network = ResNet18(config["num_features"] // 8, config["num_classes"])
    network.load_state_dict(zyxc.load_weights(file_of(model, "model.safetensors")))
    return network.eval()


def pixels_of(path: Path, recipe: dict[str, Any]) -> np.ndarray:
    """The middle of an image, upright, scaled and normalized as the model's recipe asks."""
    images, operations = library("PIL.Image"), library("PIL.ImageOps")
    try:
        with images.open(path) as stored:
            image = operations.exif_transpose(stored)
    except OSError as error:
        raise SystemExit(f"cannot read {path} as an image: {error}") from None
    if image.mode.startswith("I;16"):  # Converting would clip it to white.
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
    side = recipe["input_size"][-1]
    shorter = int(side / recipe["crop_pct"])
    width, height = (size * shorter // min(image.size) for size in image.size)
    image = image.resize((width, height), images.Resampling[recipe["interpolation"].upper()])
    left, top = round((width - side) / 2), round((height - side) / 2)
    middle = np.asarray(image)[top : top + side, left : left + side, :3] / 255
    return ((middle - recipe["mean"]) / recipe["std"]).transpose(2, 0, 1).astype(np.float32)


def _class_names(labels: Path | None, model: str, count: int) -> list[str]:
    if labels is None and model == MODEL:
        names = config_of(NAMES_ITS_CLASSES)["id2label"]
        return [names[str(number)] for number in range(count)]
    if labels is None:
        return [f"class {number}" for number in range(count)]
    names = labels.read_text("utf-8-sig").rstrip().splitlines()
    if len(names) != count:
        raise SystemExit(f"{labels} has {len(names)} lines; give one for each of {count} classes")
    return names


def main(
    images: list[Path],
    top: Annotated[int, typer.Option(min=1, help="Classes to show for each image.")] = 5,
    labels: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Class names, one a line.")
    ] = None,
    model: Annotated[str, typer.Option(help="A folder, or a name on the Hub.")] = MODEL,
) -> list[np.ndarray]:
    """Show the likeliest ImageNet classes of each image."""
    config = config_of(model)
    names = _class_names(labels, model, config["num_classes"])
    classify = zyxc.jit(load(model))
    found = []
    for path in images:
        logits = classify(Tensor(pixels_of(path, config["pretrained_cfg"])[None]))[0]
        chances, classes = logits.softmax(-1).topk(min(top, len(names)))
        print(path)
        for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
            print(f"  {chance:6.1%}  {names[number]}")
        found.append(logits.numpy())
    return found


if __name__ == "__main__":
    typer.run(main)
