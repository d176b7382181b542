"""The process of one contender in `bench.attention`. It imports only that one's framework.

A step returns the output, and then the gradients of `q`, `k` and `v` if it goes backward too.
"""

import itertools
import time
from types import SimpleNamespace

import numpy as np

from bench import worker
from bench.attention_forms import FORMS, draw
from bench.contenders import RELEASE

_TORCH_LIKE = ("arange", "masked_fill", "softmax", "tanh", "exp", "amax", "repeat_interleave")


def _with_zyxc(entry, attend, batches, is_bf16, is_backward):
    from zyxc import DType, Tape, Tensor, einsum

    shared = {name: getattr(Tensor, name) for name in _TORCH_LIKE}
    f = SimpleNamespace(**shared, einsum=einsum, dropout=Tensor.dropout)
    dtype = DType.BF16 if is_bf16 else DType.F32
    batches = [
        [*(Tensor(x.astype(dtype.numpy)) for x in floats), Tensor(padding)]
        for floats, padding in batches
    ]
    *qkv, upstream, padding = batches[0]
    with Tape(qkv) as tape:
        outputs = [attend(f, *qkv, padding)]
        if is_backward:
            outputs += tape.gradient((outputs[0] * upstream).sum(), qkv)
        frozen = tape.freeze([x.float() for x in outputs], inputs=batches[0], tune=entry.tune)

    def step(batch):
        return [x.numpy() for x in frozen.replay(batch)]

    return step, batches, {"plan_bytes": frozen.plan.peak_bytes}


def _with_torch(entry, attend, batches, is_bf16, is_backward):
    import torch

    torch.set_num_threads(entry.threads)
    shared = {name: getattr(torch, name) for name in _TORCH_LIKE}
    f = SimpleNamespace(**shared, einsum=torch.einsum, dropout=torch.nn.functional.dropout)
    compiled = torch.compile(attend, fullgraph=True, options={"cpp_wrapper": True})
    options = {"dtype": torch.bfloat16 if is_bf16 else None, "requires_grad": is_backward}

    def step(batch):
        *qkv, upstream, padding = batch
        outputs = [compiled(f, *qkv, padding)]
        if is_backward:
            outputs += torch.autograd.grad(outputs[0], qkv, upstream)
        return [x.detach().float().numpy() for x in outputs]

    batches = [
        [*(torch.tensor(x, **options) for x in floats), torch.tensor(padding)]
        for floats, padding in batches
    ]
    return step, batches, {}


def _with_jax(entry, attend, batches, is_bf16, is_backward):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def run(seed, q, k, v, upstream, padding):
        def dropout(x, p):
            return jnp.where(jax.random.bernoulli(jax.random.key(seed), p, x.shape), 0, x / (1 - p))

        f = SimpleNamespace(
            **{name: getattr(jnp, name) for name in ("arange", "tanh", "exp", "amax", "einsum")},
            masked_fill=lambda x, mask, fill: jnp.where(mask, fill, x),
            softmax=jax.nn.softmax,
            repeat_interleave=jnp.repeat,
            dropout=dropout,
        )
        output, pull_back = jax.vjp(lambda *qkv: attend(f, *qkv, padding), q, k, v)
        gradients = pull_back(upstream) if is_backward else ()
        return [x.astype(jnp.float32) for x in (output, *gradients)]

    seeds, dtype = itertools.count(), jnp.bfloat16 if is_bf16 else jnp.float32
    batches = [
        [*(jnp.array(x, dtype) for x in floats), jnp.array(padding)] for floats, padding in batches
    ]
    return lambda batch: list(map(np.asarray, run(next(seeds), *batch))), batches, {}


FRAMEWORKS = {
    "zyxc": _with_zyxc,
    RELEASE: _with_zyxc,
    "torch.compile": _with_torch,
    "jax": _with_jax,
}


def prepare(entry):
    """The step, two batches in the framework's own form, and more fields of its `Timing`."""
    form, direction = entry.workload.split()
    batches = [draw(form, int(entry.scale), seed) for seed in range(2)]
    framework = FRAMEWORKS[entry.contender]
    return framework(entry, FORMS[form], batches, form == "bf16", direction == "backward")


def _serve(entry, replies):
    started = time.perf_counter()
    step, batches, facts = prepare(entry)
    worker.answer(entry, replies, step, batches, itertools.repeat(batches[0]), started, **facts)


if __name__ == "__main__":
    worker.main(_serve)
