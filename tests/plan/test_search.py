"""The search is real: rules, records and checks each change the plan, and its result is kept."""

import contextlib
import dataclasses
import math

import pytest

import zyxc
from tests import processes
from tests.plan.steps import frozen
from zyxc import settings
from zyxc.autotune_db import Device, Kernel, Store, Trial, Verdict
from zyxc.backends.devices import backend_for
from zyxc.graph.ops import ELEMENTWISE, Op
from zyxc.plan.extract.integer_program import Extraction
from zyxc.plan.fusion.candidates import KernelFactory
from zyxc.tune.tunable import Generated, code_digest

CHAIN = (256, 256), (256, 256), (256,)
LAYER = (32, 48), (48, 64), (64,)


def chain(a, b, v):
    return (a @ b) @ v


def layer(x, w, b):
    return (x @ w + b).relu()


def is_fused_product(kernel):
    ops = {each.op for each in kernel.fused_op.program.instructions}
    return Op.CONTRACT in ops and not ops.isdisjoint(ELEMENTWISE)


def test_a_chain_of_products_is_reassociated():
    plan = frozen(chain, *CHAIN, math="fast").plan
    assert sum(kernel.ops.count("contract") for kernel in plan.kernels) == 2
    assert plan.peak_bytes < 256 * 256 * 4


def test_a_disabled_rule_is_left_out():
    as_written = frozen(chain, *CHAIN, math="fast", disable=["reassociate-matmul"]).plan
    assert as_written.peak_bytes >= 256 * 256 * 4
    assert len(frozen(layer, *LAYER, disable=["fuse-epilogue"]).plan.kernels) == 2
    with pytest.raises(zyxc.SettingError, match=r"'fuse-everything'.*fuse-epilogue"):
        frozen(layer, *LAYER, disable=["fuse-everything"])


def test_the_stored_times_decide_the_plan(monkeypatch, tmp_path):
    kernels, make = set(), KernelFactory.all_of
    monkeypatch.setattr(
        KernelFactory, "all_of", lambda *a: kernels.update(made := make(*a)) or made
    )
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "modelled"))
    frozen(layer, *LAYER)
    backend = backend_for("c", settings.current())
    device = Device(backend.fingerprint, backend.name, backend.description)

    def plan_with(fused_seconds):
        monkeypatch.setenv("ZYXC_CACHE", str(cache := tmp_path / str(fused_seconds)))
        with contextlib.closing(Store(cache)) as store:
            store.add(
                Trial(
                    Kernel(kernel.key, kernel.family, kernel.sizes, ""),
                    device,
                    kernel.default_schedules[0],
                    "guess",
                    Verdict.OK,
                    seconds=fused_seconds if is_fused_product(kernel) else 1.0,
                    code=code_digest(kernel, kernel.default_schedules[0], backend),
                )
                for kernel in kernels
            )
        plan = frozen(layer, *LAYER).plan
        assert plan.trials == 0 and all(kernel.measured for kernel in plan.kernels)
        return [kernel.seconds for kernel in plan.kernels]

    assert plan_with(fused_seconds=1.9) == [1.9]
    assert plan_with(fused_seconds=2.1) == [1.0, 1.0]


@pytest.mark.parametrize("fault", ["does nothing", "skips the last element"])
def test_a_wrong_candidate_is_rejected(fault, monkeypatch, empty_cache):
    honest = Generated.routine

    def routine(kernel, schedule):
        right, program = honest(kernel, schedule), kernel.fused_op.program
        if not is_fused_product(kernel):
            return right
        size = math.prod(program.instructions[program.outputs[0]].shape)
        last = f"((float *)args[{program.input_count}])[{size - 1}]"
        first = "return;" if fault == "does nothing" else f"float before = {last};"
        final = "" if fault == "does nothing" else f"{last} = before;"
        sources = [code.source.replace("{", "{" + first, 1).rstrip()[:-1] for code in right.codes]
        codes = [
            dataclasses.replace(code, source=source + final + "}")
            for code, source in zip(right.codes, sources, strict=True)
        ]
        return right._replace(codes=tuple(codes))

    monkeypatch.setenv("ZYXC_THREADS", "1")
    monkeypatch.setattr(Generated, "routine", routine)
    monkeypatch.delenv("ZYXC_TUNE")
    plan = frozen(layer, (8, 8), (8, 16), (16,)).plan
    assert len(plan.kernels) == 2
    with contextlib.closing(Store(empty_cache)) as store:
        verdicts = {each.verdict for each in store.everything() if isinstance(each, Trial)}
    assert verdicts == {Verdict.OK, Verdict.WRONG}


def test_a_second_process_needs_no_search_and_gives_the_same_bits(empty_cache):
    script = """
        import json, sys
        import zyxc
        from tests import clock
        from zyxc import Tape, Tensor, nn, optim

        clock.install()
        zyxc.manual_seed(0)
        model = nn.Sequential(nn.Linear(50, 24), nn.ReLU(), nn.Linear(24, 10))
        optimizer, x, y = optim.Adam(), Tensor.randn(16, 50), Tensor.randint(0, 10, (16,))
        with Tape(model) as tape:
            loss = model(x).cross_entropy(y)
            optimizer.update(model, tape.gradient(loss, model))
            step = tape.freeze([loss], inputs=[x, y], device="c")
        results = [step.replay([x, y])[0] for _ in range(3)] + list(model.parameters())
        imported = sorted({"_egglog", "optuna", "highspy"} & set(sys.modules))
        bits = [result.numpy().tobytes().hex() for result in results]
        print(json.dumps([step.plan.trials, imported, bits]))
    """
    trials, imported, bits = processes.run(script, ZYXC_TUNE="", PYTHONHASHSEED="1")
    assert trials > 0 and "_egglog" in imported
    assert processes.run(script, ZYXC_TUNE="", PYTHONHASHSEED="2") == [0, [], bits]


@pytest.mark.parametrize("tune", [0, 0.5])
def test_without_a_solution_the_greedy_plan_is_reported_and_not_kept(tune, empty_cache):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(zyxc.ZyxcWarning, match="greedy"):
        patch.setattr(Extraction, "_solve", lambda *_, **__: {})
        step = frozen(layer, *LAYER, tune=tune)
    assert step.plan.seconds == step.plan.greedy_seconds
    assert "Fallback" in step.explain()
    again = frozen(layer, *LAYER, tune=tune).explain()
    assert "Fallback" not in again and "on record chose" not in again


@pytest.mark.parametrize("order", ["solve(), freeze(), solve()", "freeze(), solve(), freeze(7)"])
def test_the_programs_own_use_of_highs_and_a_freeze_do_not_meet(order, empty_cache):
    script = f"""
        import json, highspy
        from tests.plan.steps import frozen

        def solve():
            solver = highspy.Highs()
            solver.setOptionValue("output_flag", False)
            solver.setOptionValue("threads", 2)
            solver.addVar(1, 2)
            return solver.run() == highspy.HighsStatus.kOk

        def freeze(rows=8):
            step = frozen(lambda x, w: (x @ w).relu(), (rows, 8), (8, 8))
            return "Fallback" not in step.explain()

        print(json.dumps([{order}]))
    """
    assert processes.run(script) == [True] * 3


def test_without_a_compiler_results_are_right_and_a_warning_gives_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    with pytest.warns(zyxc.ZyxcWarning, match=r'pip install "\.\[cc\]"') as caught:
        step = frozen(layer, *LAYER)
    assert caught[0].filename.endswith("steps.py")
    assert step.plan.device == "reference"
    assert "Fallback" in step.explain()


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-ffinite-math-only"])
def test_a_compiler_that_would_ignore_nan_is_not_used(monkeypatch, flag):
    monkeypatch.setenv("CC", f"cc {flag}")
    with pytest.warns(zyxc.ZyxcWarning, match="fast-math flags .* take them out of CC"):
        assert zyxc.jit(lambda x: x.isnan())(zyxc.Tensor(float("nan"))).item()


def test_a_plan_describes_its_kernels():
    step = frozen(layer, *LAYER)
    (kernel,) = step.plan.kernels
    assert {"contract", "add"} <= set(kernel.ops)
    assert (kernel.device, kernel.measured, kernel.pattern) == ("c", False, None)
    assert kernel.seconds > 0 and kernel.schedule and "void" in kernel.source
    assert kernel.name.startswith("contract+add") and " matmul " in step.explain()
    assert step.plan.trials == 0
