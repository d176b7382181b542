"""What a test does when a program or library that it needs is not installed."""

import os

import pytest


def unavailable(reason):
    """Skip the test or module, unless this run is meant to have everything: then fail it."""
    if os.environ.get("REQUIRE_ALL_TESTS") == "1":
        pytest.fail(f"{reason}, and REQUIRE_ALL_TESTS=1 allows no skipping", pytrace=False)
    pytest.skip(reason, allow_module_level=True)
