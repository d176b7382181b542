"""The process of one contender in `bench.lora`. `entry.scale` is the model's folder."""

import itertools
import json
import time
from pathlib import Path

import numpy as np

from bench import worker

ROWS, LENGTH, RANK, LEARNING_RATE = 2, 64, 8, 1e-3


def _first_values(random, shape):
    return random.uniform(-0.04, 0.04, tuple(shape)).astype(np.float32)


def _with_zyxc(entry, random):
    from examples import llama, lora

    network = llama.Llama(entry.scale, widen=True)
    network.adapt(RANK)
    for down in network.parameters()[::2]:
        down.assign(_first_values(random, down.shape))
    trainer = lora.Trainer(network, LEARNING_RATE, tune=entry.tune)
    return lambda rows: trainer.step([rows])


def _with_torch(entry, random):
    import torch
    import transformers

    torch.set_num_threads(entry.threads)
    network = transformers.LlamaForCausalLM.from_pretrained(entry.scale, dtype=torch.float32)
    network.requires_grad_(False)
    adapters = []
    for layer in network.model.layers:
        for base in (layer.self_attn.q_proj, layer.self_attn.v_proj):
            down = torch.tensor(_first_values(random, (RANK, base.in_features)), requires_grad=True)
            up = torch.zeros(base.out_features, RANK, requires_grad=True)
            base.register_forward_hook(lambda _, x, y, a=down, b=up: y + x[0] @ a.T @ b.T)
            adapters += down, up
    optimizer = torch.optim.Adam(adapters, LEARNING_RATE, fused=True)

    def step(rows):
        rows = torch.from_numpy(rows)
        logits = network(rows[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _serve(entry, replies):
    started, random = time.perf_counter(), np.random.default_rng(0)
    words = json.loads(Path(entry.scale, "config.json").read_bytes())["vocab_size"]
    batches = [random.integers(words, size=(rows, LENGTH + 1)) for rows in (ROWS, ROWS - 1)]
    step = {"zyxc": _with_zyxc, "torch": _with_torch}[entry.contender](entry, random)
    worker.answer(entry, replies, step, batches, itertools.repeat(batches[0]), started)


if __name__ == "__main__":
    worker.main(_serve)
