"""A convolutional network on Fashion-MNIST.

On Debian and Ubuntu, `apt-get install dataset-fashion-mnist` puts the data where this looks.
"""

import time
from pathlib import Path

import numpy as np
import typer

import zyxc
from zyxc import Tensor, nn, optim
from zyxc.io import idx


def load(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    found = idx.read_split(folder, split)
    if found is None:
        raise SystemExit(
            f"{folder} has no {split} images: install dataset-fashion-mnist, or pass --data FOLDER"
        )
    images, labels = found
    return images[:, None].astype(np.float32) / 255, labels.astype(np.int64)


def network(width: int, rows: int, columns: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(
        stage(1, width),
        stage(width, 2 * width),
        nn.Flatten(),
        nn.Linear(2 * width * (rows // 4) * (columns // 4), 8 * width),
        nn.ReLU(),
        nn.Linear(8 * width, 10),
    )


def size_of(model: nn.Module) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in model.state_dict().values())


def main(
    data: Path = Path("/usr/share/datasets/fashion-mnist"),
    epochs: int = 3,
    width: int = 16,
    batch: int = 100,
    seed: int = 0,
    precision: str | None = None,
    int8: bool = False,
) -> float:
    """Train on Fashion-MNIST and report the accuracy on its test set.

    The training may be in a precision of bf16 or f16. With int8, the result is quantized too.
    """
    (images, labels), (test_images, test_labels) = load(data, "train"), load(data, "test")
    zyxc.manual_seed(seed)
    shuffler, batches = np.random.default_rng(seed), len(images) // batch
    model = network(width, *images.shape[2:])
    optimizer = optim.AdamW(learning_rate=3e-3)
    schedule = optim.lr_scheduler.WarmupCosineLR(optimizer, batches // 5, epochs * batches)

    x, y = Tensor(images[:batch]), Tensor(labels[:batch])
    with zyxc.Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        step = tape.freeze([loss], inputs=[x, y], precision=precision)

    predict = zyxc.jit(lambda model, x: model(x).argmax(1))

    def accuracy_of(model: nn.Module) -> float:
        parts = np.split(test_images, range(batch, len(test_images), batch))
        model.eval()
        guesses = np.concatenate([predict(model, x).numpy() for x in parts])
        model.train()
        return float(np.mean(guesses == test_labels))

    for epoch in range(1, epochs + 1):
        started, total = time.perf_counter(), 0.0
        for rows in shuffler.permutation(len(images))[: batches * batch].reshape(batches, batch):
            (loss,) = step.replay([images[rows], labels[rows]])
            total += loss.item()
            schedule.step()
        seconds = time.perf_counter() - started
        accuracy = accuracy_of(model)
        print(f"epoch {epoch}  loss {total / batches:.4f}  test {accuracy:.2%}  {seconds:.1f} s")
    if int8:
        small = zyxc.quantize(model, [images[:1000]])
        accuracy = accuracy_of(small)
        print(f"INT8  test {accuracy:.2%}  {size_of(small) / size_of(model):.1%} of the size")
    return accuracy


if __name__ == "__main__":
    typer.run(main)
