"""Short seeded runs of the fuzzer's own command, with and without a fault to find."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.availability import unavailable
from tests.fuzz.sanitizers import runtime_of


def fuzz(*arguments):
    command = [sys.executable, "-m", "tests.fuzz", *map(str, arguments)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def require_clean(device, count, *arguments):
    status, output = fuzz("--device", device, "--count", count, *arguments)
    assert not status and f"{count} programs ran clean and 0 failed" in output, output


def require(sanitizer):
    if not runtime_of(sanitizer):
        unavailable(f"the C compiler has no {sanitizer} sanitizer")


@pytest.mark.unsampled
def test_random_programs(compiled):
    require_clean(compiled, 60 if compiled == "c" else 10)


@pytest.mark.parametrize(("sanitizer", "count"), [("address", 20), ("thread", 5)])
def test_random_programs_under_a_sanitizer(sanitizer, count):
    require(sanitizer)
    require_clean("c", count, "--sanitize", sanitizer, "--seed", 1)
