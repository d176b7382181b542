"""A contender's process for `bench.onnx_sizes`."""

import contextlib
import importlib
import itertools
import json
import time
from pathlib import Path

import numpy as np

from bench import worker
from bench.minilm_worker import sentences, step_of

_CALLS = 8
_SAMPLES = 20_000  # of each result, for comparing the contenders
# Batch sizes and lengths.
_WARM_UP = [(8, 128), (5, 37), (1, 9), (3, 100)]
_MIXED = [(1, 12), (1, 71), (2, 33), (3, 20), (4, 57), (6, 90), (7, 26), (8, 119)]
# The first Harvard sentences, in phonemes.
_WORDS = """ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks, ɡlˈuː ðə ʃˈiːt tə ðə dˈɑːɹk blˈuː
bˈækɡɹaʊnd, ɪts ˈiːzi tə tˈɛl ðə dˈɛpθ əvə wˈɛl, ðiːz dˈeɪz ɐ tʃˈɪkɪn lˈɛɡ ɪz ɐ ɹˈɛɹ dˈɪʃ,
ɹˈaɪs ɪz ˈɔfən sˈɜːvd ɪn ɹˈaʊnd bˈoʊlz, ðə dʒˈuːs ʌv lˈɛmənz mˌeɪks
fˈaɪn pˈʌntʃ""".split()  # noqa: SIM905


def _padded_batch(count, length):
    feeds = sentences(count, length, seed=length)
    lengths = np.linspace(length, length // 2, count)[:, None]
    return feeds | {"attention_mask": (np.arange(length) < lengths).astype(np.int64)}


def _utterance(ids_of, first, count):
    """As piper encodes a sentence: between two marks, with a blank after each phoneme."""
    phonemes = f"^{' '.join(_WORDS[first : first + count])}."
    ids = [at for each in phonemes for at in (*ids_of[each], *ids_of["_"])] + ids_of["$"]
    scales = np.array([0, 1, 0], np.float32)  # of the noise, the length, and the length's noise
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def _inputs(entry):
    """Those of the warm-up, and those that are timed."""
    if entry.workload == "minilm":
        return [list(itertools.starmap(_padded_batch, each)) for each in (_WARM_UP, _MIXED)]
    ids_of = json.loads(Path(entry.folder, "voice.json").read_bytes())["phoneme_id_map"]
    warm_up = [_utterance(ids_of, 0, count) for count in (20, 11, 2, 6)]
    return warm_up, [_utterance(ids_of, 1 + 3 * at, 3 + 2 * at) for at in range(_CALLS)]


def _refuse(planner, program, options):
    raise RuntimeError("it planned after the warm-up")


def _serve(entry, replies):
    warm_up, timed = _inputs(entry)
    started, stack = time.perf_counter(), contextlib.ExitStack()
    call = step_of(entry)

    def step(calls):
        if calls is timed and entry.contender == "zyxc":
            stack.enter_context(importlib.import_module("zyxc.plan.hooks").intercepting(_refuse))
        with stack:
            results = [call(feeds).reshape(-1) for feeds in calls]
        places = np.linspace(0, 1, _SAMPLES // len(calls), endpoint=False)
        return [each[(places * each.size).astype(int)] for each in results]

    worker.answer(entry, replies, step, [warm_up, timed], itertools.repeat(timed), started)


if __name__ == "__main__":
    worker.main(_serve)
