"""A small training step, on any device."""

import numpy as np

import zyxc
from tests.patterns.harness import normal
from zyxc import Tape, Tensor, nn, optim


def training_step(place, **options):
    zyxc.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 4))
    x, y = Tensor(*normal((16, 24)), device=place), Tensor(np.arange(16) % 4, device=place)
    optimizer = optim.SGD(0.1, momentum=0.9)
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        return tape.freeze([loss], inputs=[x, y], **options), model, [x, y]
