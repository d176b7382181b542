"""A small training run. As a script, it resumes from one file and saves to another."""

import sys

import numpy as np

import zyxc
from zyxc import Tensor, nn, optim


class Run:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        groups = [{"params": self.model[1], "weight_decay": 0}]
        self.optimizer = optim.AdamW(0.1, param_groups=groups)
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def freeze(self):
        x = Tensor.zeros(4, 5)
        with zyxc.Tape(self.model) as tape:
            loss = self.model(x).cross_entropy(Tensor([0, 1, 2, 1]))
            self.optimizer.update(self.model, tape.gradient(loss, self.model))
            self.step = tape.freeze([], inputs=[x])

    def train(self, steps):
        for _ in range(steps):
            random = np.random.default_rng(self.schedule.last_epoch)
            self.step.replay([random.standard_normal((4, 5), np.float32)])
            self.schedule.step()

    def save(self, path):
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        zyxc.save_weights(path, parts)

    def load(self, path):
        for name in ("model", "optimizer", "schedule"):
            getattr(self, name).load_state_dict(zyxc.load_weights(path, f"{name}."))


if __name__ == "__main__":
    run = Run()
    run.load(sys.argv[1])
    run.freeze()
    run.train(5)
    run.save(sys.argv[2])
