"""What makes a stored plan a hit or a miss, and what other processes see."""

import os
from pathlib import Path

import pytest

import zyxc
from tests import processes
from tests.custom.kernels import SWIGLU, elementwise, freeze, normal, register, swiglu, used
from zyxc import settings
from zyxc.backends.c.toolchain import find_toolchain

INPUTS = (5, 8), (5, 8)


def test_new_text_under_the_same_registration_is_a_miss():
    body = SWIGLU
    with register(kernel=lambda match: elementwise(body)(match), force=True):
        first, again = (freeze(swiglu, normal(*INPUTS)) for _ in range(2))
        body = f"{SWIGLU} /* edited */"
        edited = freeze(swiglu, normal(*INPUTS))
        body = "out[i] = 0;"
        with pytest.warns(zyxc.ZyxcWarning, match="wrong values"):
            broken = freeze(swiglu, normal(*INPUTS))
    assert [frozen.plan.trials for frozen in (first, again, edited, broken)] == [1, 0, 1, 1]
    assert "edited" in edited.plan.kernels[0].source
    assert not used(broken)


def test_a_record_vouches_only_for_the_text_at_its_own_point():
    bodies = {"broken": "out[i] = 1;", "other": SWIGLU}

    def kernel(match, variant):
        return elementwise(bodies[variant])(match)

    with register(kernel=kernel, space={"variant": list(bodies)}, force=True):
        with pytest.warns(zyxc.ZyxcWarning, match="other settings compete"):
            assert used(freeze(swiglu, normal(*INPUTS))) == ["swiglu"]
        bodies["other"] = "out[i] = 2;"
        with pytest.warns(zyxc.ZyxcWarning, match="Generated code is used"):
            assert not used(freeze(swiglu, normal(*INPUTS)))


def test_a_change_of_when_or_force_is_a_miss():
    slow = elementwise(SWIGLU, "for (volatile int spin = 0; spin < 1000000; spin++);")
    for accepts, force in [(False, True), (True, True), (True, False), (False, True)]:
        with register(kernel=slow, when=lambda match, answer=accepts: answer, force=force):
            assert len(used(freeze(swiglu, normal(*INPUTS)))) == (accepts and force)


def test_an_edited_header_is_a_miss(tmp_path):
    outer, inner = tmp_path / "outer.h", tmp_path / "inner.h"
    outer.write_text('#include "inner.h"\n')
    with register(kernel=elementwise(f'\n#include "{outer}"\n'), force=True):
        inner.write_text(SWIGLU)
        assert used(freeze(swiglu, normal(*INPUTS))) == ["swiglu"]
        inner.write_text("out[i] = a[i];")
        with pytest.warns(zyxc.ZyxcWarning, match="wrong values"):
            assert not used(freeze(swiglu, normal(*INPUTS)))


def test_a_rebuilt_binary_is_a_miss(tmp_path):
    library = tmp_path / "my kernels.so"

    def build(body):
        source = f"""#include <math.h>
            void gate(void **args, int thread, int threads) {{
                float *a = args[0], *b = args[1], *out = args[2];
                for (int i = thread; i < 40; i += threads) {body}
            }}"""
        find_toolchain(settings.current().cc).build(source, library)

    build(SWIGLU)
    binary, contents = zyxc.Binary(library, "gate"), library.read_bytes()
    with register(kernel=lambda match: binary, force=True):
        assert used(freeze(swiglu, normal(*INPUTS))) == ["swiglu"]
        build("out[i] = a[i];")
        with pytest.warns(zyxc.ZyxcWarning, match="wrong values"):
            assert not used(freeze(swiglu, normal(*INPUTS)))
    with register(kernel=lambda match: zyxc.Binary(contents, "gate"), force=True):
        frozen = freeze(swiglu, normal(*INPUTS))
    assert (used(frozen), frozen.plan.trials) == (["swiglu"], 0)


SCRIPT = """
import json, sys, warnings
from tests.custom.kernels import *

{}
with warnings.catch_warnings(record=True) as caught:
    frozen = freeze(swiglu, normal((7, 8), (7, 8)), tune=0.001)
print(json.dumps({{
    "used": used(frozen),
    "trials": frozen.plan.trials,
    "warnings": [str(warning.message) for warning in caught],
    "imported": sorted({{"_egglog", "optuna"}} & set(sys.modules)),
}}))
"""


def run(setup, *folders):
    path = os.pathsep.join(map(str, [Path(__file__).parents[2], *folders]))
    return processes.run(SCRIPT.format(setup), PYTHONPATH=path)


def test_a_second_process_needs_no_search_and_warns_again():
    setup = "register(force=True); register('idle', kernel=elementwise(''))"
    first, second = run(setup), run(setup)
    assert first["trials"] > 0
    assert first["used"] == ["swiglu"]
    assert ["'idle' was rejected" in message for message in first["warnings"]] == [True]
    assert second == first | {"trials": 0, "imported": []}


def test_a_package_ships_patterns_and_a_broken_one_only_warns(tmp_path):
    (tmp_path / "shipped.py").write_text(
        "from tests.custom import kernels\n"
        "def good(): kernels.register('shipped', force=True)\n"
        "def bad(): kernels.register('half', kernel=lambda match: 1 / 0); raise OSError('no')\n"
    )
    (metadata := tmp_path / "shipped-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: shipped\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[zyxc.patterns]\nbad = shipped:bad\ngone = missing:register\ngood = shipped:good\n"
    )
    result = run("assert 'shipped' not in sys.modules", tmp_path)
    assert result["used"] == ["shipped"]
    bad, gone = result["warnings"]
    assert "shipped:bad) failed with OSError" in bad
    assert "missing:register) failed with ModuleNotFoundError" in gone
