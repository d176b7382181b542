"""What the planner is handed: choices, order, fusion, limits and repeatability."""

import dataclasses
import functools
import json
import operator
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.egraph.harness import Explored, computed, matmul, on_tensors, operand
from zyxc.egraph import rule_names, rules_digest
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import ancestors
from zyxc.graph.ops import Op
from zyxc.plan.fusion.rules import FUSION_RULES, fusible_edges

SQUARE, VECTOR = operand(8, 8), operand(8)


def chain(a, b, v):
    return matmul(matmul(a, b), v)


def test_a_chain_is_reassociated_and_the_dominated_form_dropped():
    explored = Explored(chain, SQUARE, SQUARE, VECTOR).verify(exact=False)
    (a, b, v), (result,) = explored.inputs, explored.outputs
    assert result.inputs[0] is a and set(result.inputs[1].inputs) == {b, v}
    assert not explored.other_enodes()


def test_a_form_that_reads_shared_work_is_not_dominated():
    def function(a, b, v):
        return [matmul(matmul(a, b), v), matmul(matmul(a, b), -v)]

    explored = Explored(function, SQUARE, SQUARE, VECTOR).verify(exact=False)
    assert [len(explored.found.other_enodes[value]) for value in explored.outputs] == [1, 1]


def test_python_rules_compose_with_rule_files_and_with_each_other():
    def function(x, a, b):
        # Only once the identities are gone do the two products share an operand.
        return [build.narrow(matmul(x * 1, a), 0, 3, 1), build.narrow(matmul(x - 0.0, b), 0, 3, 1)]

    explored = Explored(function, SQUARE, SQUARE, SQUARE, math="strict").verify()
    products = [x for x in explored.found.values if x.op is Op.CONTRACT]
    assert sorted(x.size for x in products)[:3] == [8, 8, 16]
    assert explored.fired.keys() >= {"multiply-by-one", "select-first", "merge-matmuls"}


def test_winograd_applies_to_the_convolution_that_a_batch_norm_is_folded_into():
    function = on_tensors(lambda x, w, scale, shift: x.conv2d(w) * scale + shift)
    operands = operand(1, 24, 6, 6), operand(24, 24, 3, 3), *[operand(24, 1, 1)] * 2
    assert (
        Explored(function, *operands, invariant=[1, 2, 3]).verify_of_reals().fired["winograd"] == 2
    )


@pytest.mark.parametrize("from_the_left", [False, True])
def test_a_long_chain_becomes_products_with_vectors(from_the_left):
    def function(v, *matrices):
        product = functools.reduce(matmul, matrices)
        return matmul(v, product) if from_the_left else matmul(product, v)

    explored = Explored(function, VECTOR, *[SQUARE] * 5).verify(exact=False, specials=[0])
    assert [node.shape for node in ancestors(explored.outputs) if node.inputs] == [(8,)] * 5


def test_a_chain_that_would_gain_nothing_is_left_alone():
    assert not Explored(chain, SQUARE, SQUARE, SQUARE).other_enodes()


def test_shared_work_is_not_done_twice():
    def function(a, b, v):
        product = matmul(a, b)
        return [product, matmul(product, v), build.permute(product, (1, 0))]

    explored = Explored(function, SQUARE, SQUARE, VECTOR).verify(exact=False)
    assert explored.ops() == [Op.CONTRACT, Op.CONTRACT, Op.PERMUTE]


def test_a_form_may_use_a_value_that_was_traced_later():
    explored = Explored(lambda a, b, v: [chain(a, b, v), matmul(b, v)], SQUARE, SQUARE, VECTOR)
    assert explored.outputs[1] in explored.outputs[0].inputs


def test_the_trace_keeps_its_order_and_loses_its_dead_nodes():
    def function(a, unused):
        first, second = a.apply(Op.EXP), a.apply(Op.SIN)
        return [build.where(a.like(0) < 1, second / 4, a.apply(Op.COS)), first]

    ops = [value.op for value in Explored(function, SQUARE, SQUARE).verify().found.values]
    assert ops == [Op.INPUT, Op.INPUT, Op.EXP, Op.SIN, Op.CONSTANT, Op.MUL]


def test_commuted_and_transposed_forms_are_not_offered():
    def function(a, b):
        return build.permute(matmul(build.permute(a, (1, 0)), b), (1, 0)) * a / 2

    assert not Explored(function, SQUARE, SQUARE).verify().other_enodes()


def test_long_concatenations_calls_and_empty_values_pass_through():
    def function(a, empty):
        joined = build.concat([a + step for step in range(1, 8)], 1)
        order = build.call("argsort", [joined * 1], joined.shape, DType.I64, 1)
        return [order, matmul(a, build.narrow(a, 1, 0, 0)), empty, build.reduce(empty, Op.ADD, [0])]

    explored = Explored(function, SQUARE, operand(0, 3)).verify()
    assert explored.ops() == [Op.ADD] * 7 + [Op.CONCAT, Op.CALL]


STEPS = {
    "view": lambda x: build.flip(x, 0),
    "elementwise": lambda x: x.apply(Op.EXP),
    "reduction": lambda x: build.reduce(x, Op.MAX, [0]),
    "contraction": lambda x: build.contract(
        x, "ijkl"[: len(x.shape)], x, "ijkl"[: len(x.shape)], "jkl"[: len(x.shape) - 1]
    ),
    "gather": lambda x: build.gather(x, build.iota(x.shape, 0, DType.I32), 0),
    "scatter": lambda x: build.scatter(x, build.iota(x.shape, 0, DType.I32), x, 0, Op.ADD),
    "scan": lambda x: build.scan(x, Op.ADD, 0),
    "call": lambda x: build.call("argsort", [x], x.shape, x.dtype, 0),
}
ANY = [kind for kind in STEPS if kind != "call"]
FUSIONS = {
    "fuse-view": [("view", kind) for kind in ANY],
    "fuse-elementwise": [("elementwise", "view"), ("elementwise", "elementwise")],
    "fuse-into-reduction": [("elementwise", "reduction")],
    "fuse-prologue": [("elementwise", "contraction")],
    "fuse-into-indexing": [("elementwise", kind) for kind in ("gather", "scatter", "scan")],
    "fuse-gather": [("gather", kind) for kind in ANY],
    "fuse-after-reduction": [("reduction", "view"), ("reduction", "elementwise")],
    "fuse-reductions": [("reduction", "reduction")],
    "fuse-epilogue": [("contraction", "view"), ("contraction", "elementwise")],
    "fuse-reduced-contraction": [("contraction", "reduction")],
}


@pytest.mark.parametrize("disabled", ["", *FUSIONS])
def test_what_fuses(disabled):
    assert set(FUSIONS) == set(FUSION_RULES)
    pairs = [(first, second) for first in STEPS for second in STEPS]

    def function(x):
        produced = {kind: step(x) for kind, step in STEPS.items()}
        return [node for p, c in pairs for node in (produced[p], STEPS[c](produced[p]))]

    explored = Explored(function, operand(3, 3, 3), disable=["slice-of-slice"])
    edges = zip(explored.outputs[::2], explored.outputs[1::2], strict=True)
    fusible = fusible_edges(explored.found, [disabled])
    fused = {pair for pair, edge in zip(pairs, edges, strict=True) if edge in fusible}
    assert fused == {pair for name in FUSIONS if name != disabled for pair in FUSIONS[name]}


def test_a_scatter_times_one_still_fuses_into_nothing():
    explored = Explored(lambda x: -(STEPS["scatter"](x) * 1), SQUARE)
    assert explored.ops() == [Op.SCATTER, Op.NEG] and not fusible_edges(explored.found, ())


def result_of(explored, *arrays):
    return computed(explored.outputs, arrays)[explored.outputs[0]]


def repeated(step, count):
    return lambda x: functools.reduce(lambda y, _: step(y), range(count), x)


def test_long_sums_do_not_blow_up():
    total = Explored(lambda *xs: functools.reduce(operator.add, xs), *[operand()] * 40)
    assert result_of(total, *np.arange(1, 41, dtype=np.float32)) == 820
    assert (total.found.report.stopped, total.found.report.size) == ("saturated", 40 + 2 * 39)
    doubled = Explored(repeated(lambda y: y + y, 70), operand())
    assert result_of(doubled, np.float32(1)) == 2.0**70
    assert doubled.found.report.size == 71


def test_a_deep_graph():
    explored = Explored(repeated(lambda x: x * 1 + 1, 5000), operand())
    assert result_of(explored, np.float32(0)) == 5000
    assert explored.ops() == [Op.ADD] * 5000


def test_an_endless_fold_stops_at_the_iteration_limit():
    explored = Explored(lambda x: repeated(lambda y: y + 1, 1000)(x.like(0)), operand())
    assert explored.found.report.stopped == "iteration limit"
    assert result_of(explored, np.float32(0)) == 1000


def test_quadratic_growth_stops_at_the_node_limit():
    tails = repeated(lambda x: build.narrow(x, 0, 1, x.size - 1), 300)
    explored = Explored(tails, operand(303)).verify(specials=[0])
    assert explored.found.report.stopped == "node limit"


def test_the_report_is_plain_data():
    report = Explored(lambda x: x * 1, SQUARE).found.report
    assert json.loads(json.dumps(dataclasses.asdict(report)))["stopped"] == "saturated"
    assert "multiply-by-one" in str(report)


def inference(groups, bias):
    def function(x, w, b, mean, variance, scale, shift):
        y = x.conv2d(w, b if bias else None, padding=1, groups=groups)
        return y.batch_norm(mean, variance * variance + 1, scale, shift + 0).relu()

    return (
        on_tensors(function),
        operand(2, 4, 5, 5),
        operand(6, 4 // groups, 3, 3),
        *[operand(6)] * 5,
    )


@pytest.mark.parametrize(("groups", "bias"), [(1, False), (1, True), (2, True)])
def test_batch_norm_folds_into_a_convolution(groups, bias):
    explored = Explored(*inference(groups, bias), invariant=range(1, 7))
    explored.verify(exact=False, specials=(0, 0.002, 0.01))
    preferred = ancestors(explored.outputs)
    assert all(node.size <= 216 for node in preferred if node.op is Op.MUL)
    (convolution,) = (node for node in preferred if node.op is Op.CONTRACT)
    assert convolution.inputs[1].op is Op.MUL
    assert [enode.op for enode in explored.other_enodes()] == [Op.ADD]


@pytest.mark.parametrize("changing", [1, 3, 4, 5])
def test_batch_norm_stays_unless_weights_and_statistics_are_invariant(changing):
    explored = Explored(*inference(1, True), invariant={*range(1, 7)} - {changing})
    assert not explored.other_enodes()


def test_a_scale_that_varies_along_the_batch_is_not_folded():
    def function(x, w, scale, shift):
        return matmul(x, w) * build.expand(scale, (8, 8)) + build.expand(shift, (8, 8))

    column = operand(8, 1)
    assert not Explored(
        function, SQUARE, SQUARE, column, column, invariant=[1, 2, 3]
    ).other_enodes()


def test_projections_of_one_input_merge():
    function = on_tensors(lambda x, *weights: [x.linear(w).exp() for w in weights])
    explored = Explored(function, operand(2, 3, 8), operand(4, 8), operand(2, 8), operand(5, 8))
    enodes = explored.verify().other_enodes()
    assert [enode.op for enode in enodes] == [Op.SLICE] * 3
    (merged,) = {enode.inputs[0] for enode in enodes}
    assert merged.shape == (2, 3, 11) and merged.inputs[1].inputs == tuple(explored.inputs[1:])
    assert explored.ops().count(Op.CONTRACT) == 3


def listing():
    def function(a, b, c, v):
        product = matmul(matmul(matmul(a, build.permute(b, (1, 0))), c), v)
        return [product / 2 + -v, matmul(a, b), matmul(a, c)]

    found = Explored(function, SQUARE, SQUARE, SQUARE, VECTOR).found
    place = {value: at for at, value in enumerate(found.values)}
    enodes = [enode for value in place for enode in (value, *found.other_enodes.get(value, ()))]
    lines = [f"{enode} {enode.attr} {[place[x] for x in enode.inputs]}" for enode in enodes]
    return f"{lines} {found.report}"


def run_python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_threads_agree():
    with ThreadPoolExecutor(3) as pool:
        assert {future.result() for future in [pool.submit(listing) for _ in range(6)]} == {
            listing()
        }


def test_another_process_and_its_forked_child_agree():
    script = """
import os, signal, sys, threading, warnings
from tests.egraph.test_explore import listing
warnings.simplefilter("ignore", DeprecationWarning)
explored, forked = threading.Event(), threading.Event()
threading.Thread(target=lambda: (listing(), explored.set(), forked.wait())).start()
explored.wait()
print(listing(), flush=True)
if os.fork() == 0:
    signal.alarm(20)
    print(listing(), flush=True)
    sys.exit()
forked.set()
print(os.wait()[1], os.environ["RAYON_NUM_THREADS"])
"""
    assert run_python(script, RAYON_NUM_THREADS="4") == [listing(), listing(), "0 4"]


def test_a_cache_key_needs_no_egglog():
    script = """
import sys
from zyxc.egraph import rule_names, rules_digest
print(rules_digest(), len(rule_names()), "_egglog" in sys.modules)
"""
    assert run_python(script) == [f"{rules_digest()} {len(rule_names())} False"]
