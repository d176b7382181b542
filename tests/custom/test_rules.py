import pytest

import zyxc
from tests.custom.kernels import freeze, normal
from zyxc import Tensor

EXAMPLE = [Tensor.ones(4, 8)] * 2


def exponentials(frozen):
    return sum(kernel.ops.count("exp") for kernel in frozen.plan.kernels)


def two_exponentials(a, b):
    return a.exp() * b.exp()


def test_a_rule_applies_at_any_size_until_it_is_disabled_or_removed():
    inputs = normal((3, 50), (3, 50))
    with zyxc.register_rule("one-exp", two_exponentials, lambda a, b: (a + b).exp(), EXAMPLE):
        assert exponentials(freeze(two_exponentials, inputs)) == 1
        assert exponentials(freeze(two_exponentials, inputs, disable=["one-exp"])) == 2
    assert exponentials(freeze(two_exponentials, inputs)) == 2


@pytest.mark.parametrize(
    ("lhs", "rhs", "example", "where"),
    [
        (lambda a, b: a - b, lambda a, b: b - a, EXAMPLE, "at its example"),
        (lambda x: (x * x).sqrt(), lambda x: x, EXAMPLE[:1], "at its example"),
        (lambda x: x.clamp(0, 6), lambda x: x.relu(), EXAMPLE[:1], "at its example"),
        (lambda x: x.mean(1), lambda x: x.sum(1) / 8, EXAMPLE[:1], "for the shapes"),
        (lambda x, s: x * s, lambda x, s: x + x, [EXAMPLE[0], 2.0], "for the scalars"),
        (lambda x: x * 3, lambda x: x * 3.001, EXAMPLE[:1], "at its example"),
    ],
)
def test_a_false_rule_is_refused(lhs, rhs, example, where):
    with pytest.raises(ValueError, match=f"rule 'false' disagree {where}"):
        zyxc.register_rule("false", lhs, rhs, example=example)
    with pytest.raises(zyxc.SettingError):
        freeze(lambda x: x + 1, normal(2), disable=["false"])


@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        (lambda a, b, c: a @ c + b @ c, lambda a, b, c: (a + b) @ c),
        (lambda a, b, c: (a @ b) @ c, lambda a, b, c: a @ (b @ c)),
        (lambda a, b, c: a * a - b * b + c, lambda a, b, c: (a + b) * (a - b) + c),
        (lambda a, b, c: a.softmax(1).log() * b * c, lambda a, b, c: a.log_softmax(1) * b * c),
    ],
)
def test_rounding_is_no_disagreement(lhs, rhs):
    with zyxc.register_rule("true", lhs, rhs, example=[Tensor.ones(8, 8)] * 3) as rule:
        assert rule.names == ("true",)


def test_rules_from_a_file(tmp_path):
    path = tmp_path / "mine.egg"
    path.write_text(
        '(rewrite (Binary "mul" (Unary "exp" a) (Unary "exp" b)) (Unary "exp" (Binary "add" a b))'
        ' :name "from-file")'
    )
    inputs = normal((3, 50), (3, 50))
    with zyxc.load_rules(path):
        assert exponentials(freeze(two_exponentials, inputs)) == 1
        assert exponentials(freeze(two_exponentials, inputs, disable="from-file")) == 2
    path.write_text("(rewrite (Unknown a) a)")
    with pytest.raises(zyxc.FormatError, match=r"mine\.egg"):
        zyxc.load_rules(path)
