"""Tracing small graphs, and checking what the e-graph makes of them against the interpreter."""

import numpy as np

import zyxc
from zyxc.egraph import Operand, Pattern, explore
from zyxc.egraph.egglog.engine import empty_engine
from zyxc.egraph.match.patterns import instantiate, traced
from zyxc.egraph.rules.registry import active_rules
from zyxc.egraph.saturation import Saturation
from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.interpreter import evaluate
from zyxc.graph.node import ancestors
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program
from zyxc.tensor.handle import node_of, view_of

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def operand(*shape, dtype=DType.F32):
    return Operand(shape, dtype)


def tracer(function):
    """Traces a function of nodes and floats."""

    def trace(arguments):
        given = [build.placeholder(0, *x) if isinstance(x, Operand) else x for x in arguments]
        results = function(*given)
        inputs = [node for node, x in zip(given, arguments, strict=True) if isinstance(x, Operand)]
        return Program.capture(inputs, results if isinstance(results, list | tuple) else [results])

    return trace


def on_tensors(function):
    """A function of tensors as a function of nodes."""

    def on_nodes(*arguments):
        with zyxc.Tape():
            results = function(*(x if isinstance(x, float) else view_of(x) for x in arguments))
            return [
                node_of(x) for x in (results if isinstance(results, list | tuple) else [results])
            ]

    return on_nodes


def pattern(function, *example, name="pattern"):
    return Pattern(name, example, tracer(on_tensors(function)))


def samples(nodes, seed, special):
    """Small whole numbers, whose sums are exact, with a `special` share of edge values."""
    random = np.random.default_rng(seed)
    arrays = []
    for node in (node for node in nodes if node.op is Op.INPUT):
        edges = SPECIAL if node.dtype.is_float else node.dtype.bounds
        edges = np.array(edges, node.dtype.numpy)[random.integers(len(edges), size=node.shape)]
        plain = random.integers(-4, 5, node.shape).astype(node.dtype.numpy)
        arrays.append(np.where(random.random(node.shape) < special, edges, plain))
    return arrays


def compute(enode, operands, arrays):
    if enode.op is Op.INPUT:
        return arrays[enode.attr]
    with np.errstate(all="ignore"):
        result = evaluate(Instruction(enode.op, (), enode.shape, enode.dtype, enode.attr), operands)
    assert result.shape == enode.shape
    return result


def computed(nodes, arrays, known=None):
    known = dict(known or {})
    for node in ancestors(nodes, known.__contains__):
        if node not in known:
            known[node] = compute(node, [known[source] for source in node.inputs], arrays)
    return known


def assert_same(actual, expected, exact=True):
    """Equal to the bit but for which NaN; else close, finite in the same places, zeros alike."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if exact:
        np.testing.assert_array_equal(actual, expected)
    else:
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(actual), finite)
        np.testing.assert_allclose(actual[finite], expected[finite], rtol=1e-4, atol=1e-4)
    zeros = (actual == 0) & (expected == 0)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


class Explored:
    """A traced function and its alternatives, whose structure is checked on the way."""

    def __init__(self, function, *operands, disable=(), invariant=(), patterns=(), math="fast"):
        program = tracer(function)(operands)
        self.nodes = program.nodes()
        self.roots = [self.nodes[at] for at in program.results]
        self.invariant = frozenset(self.nodes[slot] for slot in invariant)
        self.found = found = explore(
            self.nodes,
            self.roots,
            frozenset(disable),
            invariant=self.invariant,
            patterns=patterns,
            math=math,
        )
        self.inputs = [found.canonical[node] for node in self.nodes[: len(operands)]]
        self.outputs = [found.canonical[self.nodes[at]] for at in program.outputs]
        self.fired = found.report.fired

        assert [(node.op, node.attr) for node in self.inputs] == [
            (Op.INPUT, slot) for slot in range(len(operands))
        ]
        earlier = set()
        for value in found.values:
            for enode in (value, *found.other_enodes.get(value, ())):
                assert (enode.shape, enode.dtype) == (value.shape, value.dtype)
                assert earlier.issuperset(enode.inputs)
            earlier.add(value)
        assert found.values == sorted(found.values, key=lambda value: value.serial)
        for match in found.matches:
            assert earlier.issuperset((*match.inputs, *match.outputs))
            assert max(x.serial for x in match.inputs) < max(x.serial for x in match.outputs)

    def ops(self):
        """The ops that the preferred e-nodes run, leaves aside."""
        return [node.op for node in ancestors(self.outputs) if node.inputs]

    def other_enodes(self):
        return [enode for enodes in self.found.other_enodes.values() for enode in enodes]

    def verify(self, exact=True, specials=(0, 0.05, 0.6)):
        """Check every value, other e-node and match against the traced graph."""
        for seed, special in enumerate(specials):
            arrays = samples(self.nodes, seed, special)
            expected, values = computed(self.nodes, arrays), computed(self.found.values, arrays)
            for node, value in self.found.canonical.items():
                assert_same(values[value], expected[node], exact)
            for value, enodes in self.found.other_enodes.items():
                for enode in enodes:
                    assert_same(computed([enode], arrays, values)[enode], values[value], exact)
            for match in self.found.matches:
                program = traced(match.pattern, match.operands, match.scalars)
                results = instantiate(program, match.arguments)
                known = computed(results, arrays, values)
                for result, output in zip(results, match.outputs, strict=True):
                    assert_same(known[result].reshape(output.shape), values[output], exact=False)
        return self

    def verify_of_reals(self):
        """Check every e-node on ordinary numbers, with no regard to the sign of a zero."""
        arrays = samples(self.nodes, 0, 0)
        expected, values = computed(self.nodes, arrays), computed(self.found.values, arrays)
        pairs = [(values[value], expected[node]) for node, value in self.found.canonical.items()]
        for value, enodes in self.found.other_enodes.items():
            pairs += [(computed([x], arrays, values)[x], values[value]) for x in enodes]
        for actual, wanted in pairs:
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)
        return self


def verify_whole_egraph(explored, exact=True):
    """Check every e-node of every e-class, extracted or not. Returns the rules that fired."""
    with empty_engine(active_rules()[0], frozenset()) as engine:
        saturation = Saturation(engine, explored.nodes, explored.invariant)
        saturation.saturate()
        eclasses = saturation.eclasses()
        fired = saturation.report(eclasses).fired
    for seed, special in enumerate((0, 0.05, 0.3, 0.9)):
        arrays = samples(explored.nodes, seed, special)
        values = []
        for first, *_ in eclasses.enodes:
            values.append(compute(first, [values[at] for at in first.operands], arrays))
        for value, enodes in zip(values, eclasses.enodes, strict=True):
            for enode in enodes:
                assert_same(
                    compute(enode, [values[at] for at in enode.operands], arrays), value, exact
                )
    return fired


def matmul(a, b):
    rows, columns = "m"[: len(a.shape) - 1], "n"[: len(b.shape) - 1]
    return build.contract(a, rows + "k", b, "k" + columns, rows + columns)
