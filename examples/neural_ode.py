"""A neural ODE: a network learns the vector field of a spiral from points along its paths.

The solver is one `scan`, so planning takes as long for a thousand steps as for ten.
"""

import math
from collections.abc import Callable

import typer

import zyxc
from zyxc import Tensor, nn, optim

DURATION = math.pi


def spiral(y: Tensor) -> Tensor:
    return y @ Tensor([[-0.2, 1.0], [-1.0, -0.2]])


def solve(field: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    """The state after each of `steps` steps of the classical Runge-Kutta method."""
    h = DURATION / steps

    def step(y: Tensor, _: None) -> tuple[Tensor, Tensor]:
        k1 = field(y)
        k2 = field(y + h / 2 * k1)
        k3 = field(y + h / 2 * k2)
        k4 = field(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    path: Tensor = zyxc.scan(step, start, length=steps)[1]
    return path


def main(
    steps: int = 500, width: int = 32, solver_steps: int = 100, batch: int = 32, seed: int = 0
) -> float:
    """Train through the solver, and report the mean squared error along new paths."""
    zyxc.manual_seed(seed)
    network = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))
    optimizer = optim.Adam(learning_rate=1e-2)

    def error(field: nn.Module, start: Tensor) -> Tensor:
        found, wanted = solve(field, start, solver_steps), solve(spiral, start, solver_steps)
        return (found - wanted).square().mean()

    @zyxc.jit
    def train() -> Tensor:
        loss: Tensor
        loss, gradients = zyxc.value_and_grad(error)(network, Tensor.rand(batch, 2) * 2 - 1)
        optimizer.update(network, gradients)
        return loss

    for done in range(1, steps + 1):
        loss = train()
        if done in (1, steps) or done % 100 == 0:
            print(f"step {done}  error {loss.item():.2e}")
    return float(loss.item())


if __name__ == "__main__":
    typer.run(main)
