"""The pool under ThreadSanitizer."""

import subprocess
from pathlib import Path

import pytest

from tests.availability import unavailable
from tests.fuzz.sanitizers import compiler, runtime_of
from zyxc.backends.c import runtime

POOL = (Path(runtime.__file__).parent / "pool.c").read_text()


@pytest.fixture
def stressed(tmp_path):
    if not runtime_of("thread"):
        unavailable("the C compiler has no ThreadSanitizer")

    def run(pool):
        source, program = (
            pool + Path(__file__).with_name("pool_stress.c").read_text(),
            tmp_path / "a",
        )
        flags = "-fsanitize=thread", "-O1", "-g", "-pthread", "-x", "c", "-", "-o", program
        subprocess.run([*compiler(), *flags], input=source, text=True, check=True)
        return subprocess.run(program, capture_output=True, text=True, timeout=300)

    return run


def test_the_pool_has_no_race(stressed):
    result = stressed(POOL)
    assert (result.stdout, result.stderr, result.returncode) == ("0 wrong\n", "", 0)


def test_a_missing_fence_is_reported(stressed):
    weakened = POOL.replace("IDLE, memory_order_release", "IDLE, memory_order_relaxed")
    assert weakened != POOL
    assert "ThreadSanitizer: data race" in stressed(weakened).stderr
