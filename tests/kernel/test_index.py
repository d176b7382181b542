"""Index arithmetic against plain integers."""

import itertools
import random

import pytest

from zyxc.kernel.ir.index import Variable, fixed, flatten, ravel, unflatten


def value_at(index, point):
    """By the index's own text, which is what the C compiler gets."""
    text = index.format(lambda variable: variable.name).replace("/", "//")
    return eval(text, {"clamp": lambda x, low, high: min(max(x, low), high)}, point)


def expression(chance, variables, depth):
    """An index, and Python source that computes the same with no simplification."""
    if not depth:
        variable = chance.choice(variables)
        return variable.index, variable.name
    index, text = expression(chance, variables, depth - 1)
    other, its_text = expression(chance, variables, chance.randrange(depth))
    number, divisor = chance.randint(-9, 12), chance.choice([1, 2, 3, 4, 6, 8, 12])
    return chance.choice(
        [
            (index + other, f"({text} + {its_text})"),
            (index - other, f"({text} - {its_text})"),
            (index * divisor + other, f"({text} * {divisor} + {its_text})"),
            (number - index, f"({number} - {text})"),
            (index * number, f"({text} * {number})"),
            (index // divisor, f"({text} // {divisor})"),
            (index % divisor, f"({text} % {divisor})"),
            (index // divisor * divisor + index % divisor, text),
            (
                index.clamped(number, number + divisor),
                f"min(max({text}, {number}), {number + divisor})",
            ),
            (index.at_most(number), f"min({text}, {number})"),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed):
    chance = random.Random(seed)
    for _ in range(100):
        i, j, k = (Variable(name, chance.choice([1, 2, 3, 4, 7])) for name in "ijk")
        index, text = expression(chance, [i, j, k], chance.randint(1, 5))
        replacement, its_text = expression(chance, [j, k], 2)
        substituted = index.substitute({i: replacement % i.extent})
        operands = [*index.nested()][1:]
        for values in itertools.product(*(range(each.extent) for each in (i, j, k))):
            point = dict(zip("ijk", values, strict=True))
            expected = eval(text, {}, point)
            assert index.low <= value_at(index, point) == expected <= index.high, (text, index)
            if (stride := index.stride(j)) is not None and point["j"]:
                assert expected - eval(text, {}, point | {"j": point["j"] - 1}) == stride
            moved = point | {"i": eval(its_text, {}, point) % i.extent}
            assert value_at(substituted, point) == eval(text, {}, moved), (text, its_text)
            assert all(each.low <= value_at(each, point) <= each.high for each in operands)


def test_no_division_is_of_a_negative_number():
    i = Variable("i", 10)
    assert repr((i.index - 7) // 4) == "((i + 1) / 4) - 2"
    assert repr((3 - i.index) % 4) == "((-i + 11) % 4)"


def test_a_reshape_and_its_inverse_leave_no_division():
    axes = [Variable(name, extent) for name, extent in zip("ijk", (6, 5, 4), strict=True)]
    for shape in [(120,), (3, 2, 20), (8, 15), (1, 30, 1, 4)]:
        assert flatten(unflatten(ravel(axes), shape), shape) == ravel(axes)
    assert unflatten(ravel(axes), (6, 5, 4)) == [axis.index for axis in axes]
    assert (axes[0].index * 8 + 3) % 4 == fixed(3)
