"""The program behind the files in a release's folder.

To store a release's files, run this with that release: `python program.py FOLDER`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import zyxc
from zyxc import Tape, Tensor, nn, optim

IMAGES = np.sin(np.arange(16 * 12, dtype=np.float32)).reshape(16, 12)
LABELS = np.arange(16) % 4


def untrained():
    layers = nn.Linear(12, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)
    return nn.Sequential(*layers), optim.Adam(learning_rate=0.01)


def training_step(model, optimizer, **options):
    images, labels = Tensor(IMAGES), Tensor(LABELS)
    with Tape(model) as tape:
        loss = model(images).cross_entropy(labels)
        optimizer.update(model, tape.gradient(loss, model))
        return tape.freeze([loss], inputs=[images, labels], **options)


def losses(step):
    return [step.replay([IMAGES, LABELS])[0].item() for _ in range(3)]


def store(folder, cache):
    def command(*words):
        subprocess.run([sys.executable, "-m", "zyxc", *words], check=True)

    os.environ.update(ZYXC_CACHE=str(cache), ZYXC_THREADS="1", ZYXC_BACKEND="c")
    zyxc.manual_seed(0)
    model, optimizer = untrained()
    step = training_step(model, optimizer, tune=15)
    losses(step)
    step.save(folder / "step.zyxc")
    checkpoint = {"model": model, "optimizer": optimizer, "epoch": 3}
    zyxc.save_weights(folder / "checkpoint.safetensors", checkpoint)
    (folder / "next_losses.json").write_text(json.dumps(losses(step)) + "\n")
    command("export", folder / "step.zyxc", "-o", cache / "out")
    shutil.copy(cache / "out" / "model.weights", folder)
    command("db", "export", folder / "records.jsonl")
    shutil.copyfile(cache / "tuning.sqlite", folder / "tuning.sqlite")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        store(Path(sys.argv[1]), Path(cache))
