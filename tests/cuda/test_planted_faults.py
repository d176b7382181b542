"""Faults in what only CUDA has are caught at first use too."""

import pytest

import zyxc
from tests.patterns.harness import assert_agree, freeze, normal
from zyxc import settings
from zyxc.backends.cuda.dialect import CudaPrinter
from zyxc.kernel.gpu.grid import GpuBuilder
from zyxc.kernel.triton.emitter import BlockEmitter
from zyxc.plan.cache.first_use import left_out


def test_several_faults_at_once(cuda, triton, empty_cache, monkeypatch):
    def merged(self, parts, written, original=CudaPrinter.merged):
        return original(self, [parts[0]] * len(parts), written)

    def fragments(self, row, transposed, original=GpuBuilder.load_fragments):
        return original(self, row, not transposed)

    monkeypatch.setattr(CudaPrinter, "merged", merged)
    monkeypatch.setattr(GpuBuilder, "load_fragments", fragments)
    monkeypatch.setattr(BlockEmitter, "_in_range", lambda *_: [])
    monkeypatch.setattr(CudaPrinter, "shuffle_xor", lambda self, text, *_: text)
    arrays = normal((50, 40), (40, 30))

    def layer(_, x, weight):
        return [(x @ weight).softmax(-1), x * 2]

    with pytest.warns(zyxc.ZyxcWarning, match="is left out"):
        step = freeze(layer, arrays, precision="bf16")
    failed = {"subgroups", "tensor-cores", "merged-launches", "triton-contraction", "triton-tiled"}
    assert left_out("cuda", settings.current()).keys() == failed
    assert step.plan.device == "cuda"
    assert_agree(step, freeze(layer, arrays, precision="bf16", device="reference"), arrays)
