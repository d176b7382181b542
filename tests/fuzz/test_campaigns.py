"""Short seeded runs of the fuzzer's own command, with and without a fault to find."""

import re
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
    return output


def require(sanitizer):
    if not runtime_of(sanitizer):
        unavailable(f"the C compiler has no {sanitizer} sanitizer")


@pytest.mark.unsampled
def test_random_programs(compiled):
    require_clean(compiled, 40 if compiled == "c" else 5)


def test_random_loops_branches_and_repeated_blocks(compiled):
    count = 20 if compiled == "c" else 5
    require_clean(compiled, count, "--favor", "loop", "while_loop", "branch", "repeat")


def test_random_programs_with_tiled_kernels(compiled):
    count = 8 if compiled == "c" else 3
    output = require_clean(compiled, count, "--ops", "attention", "linear_and_loss")
    assert "tiling: any" in output, output


def test_random_programs_with_sizes_that_vary(compiled):
    output = require_clean(compiled, 25 if compiled == "c" else 4, "--sizes", "varying")
    assert "down to 1" in output, output


def test_a_planted_lack_of_masks_is_found():
    ops = "--ops", "reduce", "--sizes", "varying"
    status, output = fuzz("--plant", "mask", *ops, "--count", 6, "--shrink", 0)
    assert status and "elements of result" in output, output


def test_random_programs_with_fast_math():
    require_clean("c", 12, "--math", "fast", "--ops", "contract", "product_and_scale")


@pytest.mark.parametrize(("sanitizer", "count"), [("address", 10), ("thread", 3)])
def test_random_programs_under_a_sanitizer(sanitizer, count):
    require(sanitizer)
    require_clean("c", count, "--sanitize", sanitizer, "--seed", 1)


def test_a_planted_rule_is_found_and_shrunk():
    ops = "--ops", "binary", "--sizes", "fixed"
    status, output = fuzz("--plant", "rule", *ops, "--count", 60, "--shrink", 600)
    assert status and "planted ×" in output and "on special values" in output, output
    assert len(re.findall(r"^%\d+:", output, re.MULTILINE)) <= 4, output


def test_a_planted_tile_that_is_off_by_one_is_found():
    status, output = fuzz("--plant", "tile", "--ops", "contract", "--count", 12, "--shrink", 0)
    assert status and "elements of result" in output, output


@pytest.mark.parametrize(("plant", "op"), [("loop", "loop"), ("link", "repeat")])
def test_a_planted_fault_in_a_subprogram_is_found(plant, op):
    ops = "--ops", "binary", "--favor", op
    status, output = fuzz("--plant", plant, *ops, "--count", 20, "--shrink", 0)
    assert status and "elements of result" in output, output


def test_a_planted_overrun_within_the_arena_is_reported():
    require("address")
    status, output = fuzz("--plant", "arena", "--sanitize", "address", "--count", 4, "--shrink", 0)
    assert status and "AddressSanitizer: heap-buffer-overflow" in output, output
