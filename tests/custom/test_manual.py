import re
from pathlib import Path

import numpy as np
import pytest

import zyxc
from tests.custom.kernels import verdict

MANUAL = Path(__file__).parents[2] / "docs" / "custom-kernels.md"


def test_the_manual_leads_to_a_winning_tuned_kernel(monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", "1")
    names = {}
    with pytest.warns(zyxc.ZyxcWarning, match="'peaks' was rejected.*wrong values: on special"):
        for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
            exec(block, names)

    assert verdict(names["first"], "peaks").startswith("rejected")
    assert verdict(names["second"], "peaks").startswith("won")
    assert names["winner"].schedule["tile"] in (256, 1024, 4096)
    signal = np.random.default_rng(1).standard_normal((4, 8192), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.abs(signal), 256, axis=1)
    for frozen in (names["first"], names["second"]):
        (found,) = frozen.replay([signal])
        np.testing.assert_allclose(found.numpy(), np.log(windows.max(-1)), rtol=1e-5)
