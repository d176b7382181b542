"""Per-sample gradient clipping with noise, the step of DP-SGD, as `vmap` of `grad`.

It shows the computation only. A privacy guarantee also needs an accountant and secure noise.
"""

import typer

import zyxc
from zyxc import Tensor, nn, optim


def samples(count: int) -> tuple[Tensor, Tensor]:
    """Points of a square, and whether their two coordinates have the same sign."""
    points = Tensor.rand(count, 2) * 2 - 1
    return points, (points.prod(1) > 0).long()


def clipped_gradient(model: nn.Module, point: Tensor, label: Tensor, limit: float) -> list[Tensor]:
    """One sample's gradient, scaled down to a norm of at most `limit`."""
    gradients = zyxc.grad(lambda model: model(point[None]).cross_entropy(label[None]))(model)
    scale = limit / optim.grad_norm(gradients).clamp(min=limit)
    return [gradient * scale for gradient in gradients]


def main(
    steps: int = 500,
    width: int = 32,
    batch: int = 128,
    limit: float = 1.0,
    noise: float = 1.0,
    seed: int = 0,
) -> float:
    """Train a classifier on clipped and noisy gradients, and report its accuracy."""
    zyxc.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))
    optimizer = optim.Adam(learning_rate=2e-2)

    @zyxc.jit
    def train() -> None:
        each = zyxc.vmap(clipped_gradient, (None, 0, 0, None))(model, *samples(batch), limit)
        sums = [gradient.sum(0) for gradient in each]
        optimizer.update(model, [(x + noise * limit * Tensor.randn(x.shape)) / batch for x in sums])

    points, labels = samples(1000)
    for done in range(1, steps + 1):
        train()
        if done in (1, steps) or done % 100 == 0:
            accuracy = (model(points).argmax(1) == labels).float().mean().item()
            print(f"step {done}  accuracy {accuracy:.3f}")
    return float(accuracy)


if __name__ == "__main__":
    typer.run(main)
