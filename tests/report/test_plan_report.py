import itertools

import numpy as np
import pytest

from zyxc import Tape, Tensor, nn, optim
from zyxc.autotune_db import Device, Kernel, Trial, Verdict
from zyxc.report import charts, graph
from zyxc.report.ceilings import Ceilings


@pytest.fixture(scope="module")
def training():
    layers = [each for _ in range(8) for each in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())]
    model, optimizer = nn.Sequential(*layers), optim.Adam()
    x, y = Tensor.ones(16, 32), Tensor(np.arange(16))
    with Tape(model) as tape:
        loss = model(x).cross_entropy(y)
        optimizer.update(model, tape.gradient(loss, model))
        return tape.freeze([loss], inputs=[x, y])


def test_a_products_work_is_counted(report_of):
    a, b = Tensor.ones(48, 40), Tensor.ones(40, 32)
    with Tape(a, b) as tape:
        product = a @ b
        frozen = tape.freeze([product.relu()])
    (kernel,) = report_of(frozen).kernels
    assert kernel.info.flop == 2 * 48 * 40 * 32 + 48 * 32
    assert kernel.info.nbytes == 4 * (48 * 40 + 40 * 32 + 48 * 32 * 1.5)
    assert len(kernel.lines) == 2
    (unfused,) = [other for other in kernel.info.unused if "matmul" not in other.name]
    assert (unfused.extra_kernels, unfused.measured) == (1, False)
    assert unfused.seconds + unfused.extra_seconds > kernel.seconds


@pytest.mark.parametrize(
    ("function", "flop"),
    [
        (lambda h, w: (h @ w)[:, -1], 2 * 4 * 40 * 32),
        (lambda h, w: (h @ w).relu()[:, :, :8], (2 * 40 + 1) * 4 * 48 * 8),
        (lambda h, w: h.exp()[0], 48 * 40),
        (lambda h, w: h.sum(2)[:, ::2], 4 * 24 * 40),
    ],
)
def test_work_that_a_slice_skips_is_not_counted(report_of, function, flop):
    h, w = Tensor.ones(4, 48, 40), Tensor.ones(40, 32)
    with Tape(h, w) as tape:
        frozen = tape.freeze([function(h, w)])
    assert sum(kernel.info.flop for kernel in report_of(frozen).kernels) == flop


def test_a_line_that_the_rules_rewrote_away_stays_with_its_user(report_of):
    a, b = Tensor.ones(24, 40, 1), Tensor.ones(1, 40, 16)
    with Tape(a, b) as tape:
        terms = a * b
        total = terms.sum(1)
        report = report_of(tape.freeze([total]))
    (kernel,) = report.kernels
    assert "contract" in kernel.planned.ops
    assert [line.text for line in kernel.lines] == ["terms = a * b", "total = terms.sum(1)"]
    assert report.explanation.saturation.fired


def test_every_kernel_has_a_line_and_reads_only_from_earlier_ones(report_of, training):
    kernels = report_of(training).kernels
    assert len(kernels) > 60
    for kernel in kernels:
        assert kernel.lines
        producers = [kernels[at] for at in kernel.info.producers]
        assert all(each.is_prepack or each.number < kernel.number for each in producers)


def test_buffers_follow_the_kernels_and_fit_the_peak(report_of, training):
    report = report_of(training)
    blocks = [block for block in report.explanation.buffers if not block.is_persistent]
    timeline = charts.timeline(report.explanation.buffers)
    assert max(block.last for block in blocks) == len(training.plan.kernels) - 1
    for block in blocks:
        assert block.first == block.last or block.first in report.kernels[block.last].info.producers
    assert 0 < timeline.peak_live_bytes <= timeline.arena_bytes <= training.plan.peak_bytes


def test_boxes_never_overlap_and_edges_run_down(report_of, training):
    layout = graph.laid_out(report_of(training).kernels)
    for one, other in itertools.combinations(layout.boxes, 2):
        assert abs(one.x - other.x) > graph.WIDTH or abs(one.y - other.y) > graph.HEIGHT
    assert all(layout.boxes[s - 1].y < layout.boxes[t - 1].y for s, t, *_ in layout.edges)
    assert max(box.x for box in layout.boxes) + graph.WIDTH < layout.width


def test_the_roof_for_traffic_depends_on_the_footprint():
    ceilings = Ceilings(100.0, {10: 50.0, 1000: 5.0})
    assert ceilings.min_seconds(200, 5) == (2, 0.1)
    assert ceilings.min_seconds(0, 500) == (0, 10)
    assert ceilings.min_seconds(0, 2000) == (0, 400)


def test_a_tuning_curve_follows_the_best_so_far():
    subject = Kernel("key", "rows", (), ""), Device("print", "c", "")
    trials = [
        Trial(*subject, {}, "guess", Verdict.OK if seconds else Verdict.WRONG, seconds=seconds)
        for seconds in (None, 4e-6, 8e-6, 1e-6, None)
    ]
    curve = charts.tuning_curve(trials)
    assert (curve.first_seconds, curve.best_seconds) == (4e-6, 1e-6)
    assert curve.best == curve.frame.stairs([(2, 4e-6), (3, 4e-6), (4, 1e-6), (5, 1e-6)])
    assert charts.tuning_curve(trials[:2]) is None


def test_kernels_are_named_by_their_work_and_this_programs_lines():
    source = """with Tape(w) as tape:
    hidden = (x @ w + b).relu()
    step = tape.freeze([hidden, tape.gradient(hidden.sum(), w)], inputs=[x, w, b])"""
    x, w, b = Tensor.ones(6, 20), Tensor.ones(20, 12), Tensor.ones(12)
    # The second program equals the first, so its plan comes from the cache.
    for file, blank_lines in [("first.py", 0), ("second.py", 7)]:
        names = {"Tape": Tape, "x": x, "w": w, "b": b}
        exec(compile("\n" * blank_lines + source, file, "exec"), names)
        explained, place = names["step"].explain(), f"{file}:{blank_lines + 2}"
        assert f"matmul 6×20×12 + add, relu  {place}" in explained
        assert f"gradient of {place}" in explained
        assert "no match" not in explained
