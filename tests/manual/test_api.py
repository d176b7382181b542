"""docs/api.md lists exactly what is public."""

import inspect
import pkgutil
import re

import pytest

import zyxc
import zyxc.onnx
from tests.manual.pages import text_of


def listed():
    """For each section that is named after a module or a class, its tables' first columns."""
    sections = re.findall(r"(?ms)^## `([\w.]+)`\n(.*?)(?=^## |\Z)", text_of("docs/api.md"))
    return {
        owner: re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|([^|]*)", body)))
        for owner, body in sections
    }


def exports(module):
    """The names that `module` exports, and those of each module that it exports in turn."""
    found = {module.__name__: []}
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            found |= exports(member)
        else:
            found[module.__name__].append(name)
    return found


def members(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


LISTED = listed()
EXPORTS = exports(zyxc) | exports(zyxc.onnx)


def test_the_sections_are_the_public_modules():
    assert {name for name in LISTED if inspect.ismodule(pkgutil.resolve_name(name))} == set(EXPORTS)


@pytest.mark.parametrize("module", EXPORTS)
def test_a_module_lists_its_exports(module):
    assert sorted(LISTED[module]) == sorted(EXPORTS[module])


def test_completion_offers_only_what_is_exported():
    assert members(zyxc) == set(zyxc.__all__)


def test_tapes_list_their_members():
    x = zyxc.Tensor([1.0])
    with zyxc.Tape(x) as tape:
        frozen = tape.freeze([x + 1], device="reference")
    assert set(LISTED["zyxc.Tape"]) == members(tape)
    assert set(LISTED["zyxc.FrozenTape"]) == members(frozen) | members(frozen.plan)


def test_every_member_of_a_tensor_is_listed_here_or_among_the_ops():
    ops = set(re.findall(r"`(?:Tensor\.)?(\w+)`", text_of("docs/ops.md")))
    pools = {f"{op}{rank}d" for op in ops if op.endswith("_pool") for rank in (1, 2, 3)}
    assert set(LISTED["zyxc.Tensor"]) <= members(zyxc.Tensor)
    assert members(zyxc.Tensor) - set(LISTED["zyxc.Tensor"]) <= ops | pools
