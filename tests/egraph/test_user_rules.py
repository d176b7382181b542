"""Rules from two functions, and from egglog files."""

import functools
import operator

import pytest

from tests.egraph.harness import Explored, on_tensors, operand, pattern, tracer
from zyxc import egraph
from zyxc.errors import DTypeError, FormatError, ShapeError, ZyxcError
from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op

MATRIX = operand(4, 8)
CUBE = """
; Cubes by multiplying.
(rewrite (Binary "pow" x (Constant "3.0" d s))
         (Binary "mul" x (Binary "mul" x x))
         :name "cube")
"""


@pytest.fixture
def add():
    added = []

    def add_rules(rules):
        egraph.add_rules(rules)
        added.append(rules)
        return rules

    yield add_rules
    for rules in added:
        egraph.remove_rules(rules)


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        path = tmp_path / "my rules.egg"
        path.write_bytes(text.encode(encoding))
        return egraph.read_rules(path)

    return read_text


def rewrite(name, left, right, *example):
    return egraph.Rewrite(pattern(left, *example, name=name), tracer(on_tensors(right)))


def cubed(**options):
    return Explored(lambda x: x.apply(Op.POW, 3), operand(5, 3), **options).verify()


@pytest.mark.parametrize("from_file", [False, True])
def test_a_rule_adds_a_form_until_it_is_disabled_or_removed(add, read, from_file):
    digest = egraph.rules_digest()
    power = egraph.Pattern("cube", (MATRIX,), tracer(lambda x: x.apply(Op.POW, 3)))
    rules = read(CUBE) if from_file else egraph.Rewrite(power, tracer(lambda x: x * x * x))
    add(rules)
    assert "cube" in egraph.rule_names() and egraph.rules_digest() != digest
    explored = cubed()
    assert explored.ops() == [Op.MUL, Op.MUL] and explored.fired["cube"] == 1
    assert [enode.op for enode in explored.other_enodes()] == [Op.POW]
    assert cubed(disable=["cube"]).ops() == [Op.POW]
    egraph.remove_rules(rules)
    assert cubed().ops() == [Op.POW] and egraph.rules_digest() == digest


def test_both_sides_are_traced_at_the_sizes_and_scalars_found(add):
    add(
        rewrite(
            "mean",
            lambda x, s: (x * s).mean(1),
            lambda x, s: x.sum(1) * (s / x.shape[1]),
            MATRIX,
            2.0,
        )
    )
    explored = Explored(on_tensors(lambda x: (3 * x).mean(1)), operand(6, 7))
    assert explored.verify(exact=False, specials=[0]).ops() == [Op.REDUCE, Op.MUL]
    assert "mean" not in Explored(on_tensors(lambda x: (3 * x).mean(0)), operand(6, 6)).fired


def test_a_rule_that_never_ends_is_stopped(add):
    add(rewrite("halves", lambda x: x.exp(), lambda x: (x * 0.5).exp() ** 2, MATRIX))
    explored = Explored(lambda x: x.apply(Op.EXP), MATRIX).verify(exact=False)
    assert explored.found.report.stopped == "iteration limit" and explored.ops() == [Op.EXP]


def test_every_form_that_is_not_dominated_is_offered(add, read):
    """Each of the five reads a value that the others do not."""
    term = '(Binary "max" (Binary "sub" x (Constant "{}" d s)) (Constant "inf" d s))'
    rules = (f"(rewrite {term.format(n)} {term.format(n + 1)})" for n in range(1, 5))
    add(read("\n".join(rules)))
    explored = Explored(
        lambda x: [(x - 1).apply(Op.MAX, float("inf")), *(x - n for n in range(1, 6))], MATRIX
    )
    assert len(explored.verify().other_enodes()) == 4


def test_associativity_is_stopped(add, read):
    add(read('(birewrite (Binary "add" (Binary "add" a b) c) (Binary "add" a (Binary "add" b c)))'))
    explored = Explored(lambda *xs: functools.reduce(operator.add, xs), *[operand(2)] * 40)
    assert explored.verify(specials=[0]).found.report.stopped == "node limit"
    assert "my-rules:1" in explored.fired


def test_a_file_may_have_relations_and_guards(add, read):
    text = """
(relation Even (String))
(Even "cos")
(rule ((= e (Unary op (Unary "neg" x))) (Even op) (= d (dtype x)) (float d))
      ((union e (Unary op x))) :name "even")
"""
    add(read(text))
    explored = Explored(on_tensors(lambda x: (-x).cos().sum(1) @ x), MATRIX).verify(exact=False)
    assert explored.ops() == [Op.COS, Op.REDUCE, Op.CONTRACT]
    assert "even" in explored.fired


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read(CUBE.replace("\n", newline), encoding).entries == read(CUBE).entries


@pytest.mark.parametrize(
    ("text", "number"), [("1e-5", 1e-5), ("0.50", 0.5), (".25", 0.25), ("1E3", 1000), ("3.", 3)]
)
def test_a_constant_matches_however_it_is_written(add, read, text, number):
    add(read(CUBE.replace("3.0", text)))
    assert "cube" in Explored(lambda x: x.apply(Op.POW, number), MATRIX).fired


@pytest.mark.parametrize("name", [".hidden.egg", "(old) rules.egg", "+.egg"])
def test_a_file_of_any_name_can_name_its_rules(add, tmp_path, name):
    (tmp_path / name).write_text(CUBE.replace(':name "cube"', ""))
    (rule,) = add(egraph.read_rules(tmp_path / name)).names
    assert rule.endswith(":3") and rule in cubed().fired


def test_the_digest_follows_rules_and_not_comments(read):
    assert (
        read("; more\n" + CUBE).digest == read(CUBE).digest != read(CUBE.replace("3", "4")).digest
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('(rewrite (Unary "neg" x) x', "never closed"),
        ('(rewrite (Unary "neg x) x)', "string is not closed"),
        (")", "outside any command"),
        ("(rewrite x)", "left and a right side"),
        ('(rewrite (Unary "neg" x) x :subsume)', "takes only"),
        ('(rewrite (Unary "neg" x) x :name "a b")', "is no name"),
        ('(rewrite (Unary "neg" x) x :ruleset fuse)', "cannot choose its ruleset"),
        ("(run 100)", r"\(run\) is not supported"),
        ('(include "other.egg")', r"\(include\) is not supported"),
        ('(rule ((= e (Unary "neg" x))) ((delete (Unary "neg" x))))', "delete is not supported"),
        ('(rule ((= e (Unary "neg" x))) ((set (shape e) "[]")))', "only its own"),
        ("(rule ((= a (py-dict))) ())", "may not run Python"),
        ("(rewrite (Negate x) x)", "Negate"),
        ('(rewrite (Unary "neg" x) y)', "Unbound symbol y"),
        ("(rewrite (Unary 1 x) x)", "egglog refuses"),
        ("(relation Steady (Tensor))", "egglog refuses"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, text, problem):
    with pytest.raises(FormatError, match=rf"my rules\.egg, line 7: .*{problem}"):
        egraph.verify_rules(read(f"{CUBE}\n{text}\n"))
    assert cubed().ops() == [Op.POW]


def test_a_file_must_be_text_with_a_rule(read):
    with pytest.raises(FormatError, match="line 2: this is not UTF-8"):
        read("\n(é)", "latin-1")
    with pytest.raises(FormatError, match="holds no rules"):
        read("; nothing\n")


def test_names_are_unique(add, read):
    add(read(CUBE))
    for name in ("cube", "commute"):
        with pytest.raises(ValueError, match=f"already a rule named '{name}'"):
            add(read(CUBE.replace("cube", name)))


@pytest.mark.parametrize(
    ("right", "error", "message"),
    [
        ('(Permute x "[1, 0]")', ShapeError, r"equates F32\[4,8\] with F32\[8,4\]"),
        ('(Cast x "F64")', DTypeError, r"equates F32\[4,8\] with F64\[4,8\]"),
        ('(Unary "sine" x)', ShapeError, "a term that has no shape"),
        ('(Binary "add" x (Reshape x "[32]"))', ShapeError, "a term that has no shape"),
        ("(Slice x 0 0 1 (/ 4 0))", ZyxcError, "failed in egglog"),
    ],
)
def test_a_union_of_unlike_values_is_an_error(add, read, right, error, message):
    add(read(f'(rewrite (Unary "sin" x) {right} :name "wrong")'))
    with pytest.raises(error, match=message) as caught:
        Explored(lambda x: x.apply(Op.SIN), MATRIX)
    assert "wrong" in str(caught.value)
    assert Explored(lambda x: x.apply(Op.SIN), MATRIX, disable=["wrong"]).ops() == [Op.SIN]


def test_two_functions_must_agree_in_shape_and_dtype(add):
    with pytest.raises(ShapeError, match=r"F32\[4, 8\] on the left and F32\[8, 4\] on the right"):
        rewrite("wrong", lambda x: x.sin(), lambda x: x.T, MATRIX)
    with pytest.raises(DTypeError, match=r"F64\[4, 8\] on the right"):
        rewrite("wrong", lambda x: x.sin(), lambda x: x.to(DType.F64), MATRIX)
    add(rewrite("square-only", lambda x: x.sin(), lambda x: x.T, operand(3, 3)))
    with pytest.raises(ShapeError, match="rule 'square-only' equates"):
        Explored(lambda x: x.apply(Op.SIN), MATRIX)
