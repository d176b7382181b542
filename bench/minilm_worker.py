"""A contender's process for `bench.minilm`. An entry's scale is the number of tokens."""

import importlib
import itertools
import time
from pathlib import Path

import numpy as np

from bench import worker

_VOCABULARY = 30522


def sentences(count, length, seed):
    tokens = np.random.default_rng(seed).integers(_VOCABULARY, size=(count, length))
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def step_of(entry):
    """From arrays to an array. Only this contender's library is imported."""
    path = Path(entry.folder, "model.onnx")
    if entry.contender == "zyxc":
        model = importlib.import_module("zyxc.onnx").load(path, tune=entry.tune)
        return lambda feeds: model(**feeds)[0].numpy()
    runtime = importlib.import_module("bench.contenders.with_onnxruntime")
    session = runtime.session_for(path, entry.threads)
    return lambda feeds: session.run(None, feeds)[0]


def _serve(entry, replies):
    batches = [sentences(1, int(entry.scale), seed) for seed in range(2)]
    started = time.perf_counter()
    worker.answer(entry, replies, step_of(entry), batches, itertools.cycle(batches), started)


if __name__ == "__main__":
    worker.main(_serve)
