"""A physics-informed network: it learns a damped oscillation from its equation alone.

    u'' + 2 d u' + w² u = 0,   u(0) = 1,   u'(0) = 0

The loss holds the network's second derivative, so training differentiates three times.
"""

import math

import numpy as np
import typer

import zyxc
from zyxc import Tensor, nn, optim

DAMPING = 1.0


def exact(t: np.ndarray, frequency: float) -> np.ndarray:
    damped = math.sqrt(frequency**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(damped * t) + DAMPING / damped * np.sin(damped * t))


def main(
    steps: int = 2000, width: int = 32, points: int = 128, frequency: float = 8.0, seed: int = 0
) -> float:
    """Solve the oscillator for times from 0 to 1, and report the largest error."""
    if frequency <= DAMPING:
        raise SystemExit(f"--frequency must be above the damping, {DAMPING}, or nothing oscillates")
    zyxc.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )
    optimizer = optim.Adam(learning_rate=2e-2)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def solution(t: Tensor) -> Tensor:
        # This form meets both starting conditions whatever the network gives.
        return 1 + (frequency * t / 2).tanh().square() * network(4 * t - 2)

    with zyxc.Tape(network) as tape:
        t = Tensor.rand(points, 1)  # each replay draws new times
        u = solution(t)
        (velocity,) = tape.gradient(u.sum(), [t])
        (acceleration,) = tape.gradient(velocity.sum(), [t])
        loss = ((acceleration + 2 * DAMPING * velocity) / frequency**2 + u).square().mean()
        optimizer.update(network, tape.gradient(loss, network))
        step = tape.freeze([loss], inputs=[])

    times = np.linspace(0, 1, 201, dtype=np.float32)[:, None]
    for done in range(1, steps + 1):
        (loss,) = step.replay()
        schedule.step()
        if done in (1, steps) or done % 200 == 0:
            error = np.abs(solution(Tensor(times)).numpy() - exact(times, frequency)).max()
            print(f"step {done}  residual {loss.item():.2e}  largest error {error:.4f}")
    return float(error)


if __name__ == "__main__":
    typer.run(main)
