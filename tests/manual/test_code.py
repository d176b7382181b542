"""The Python blocks of each page run, in order, as one program in an empty folder."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import zyxc
from tests import devices
from tests.availability import unavailable
from tests.custom.kernels import verdict
from tests.manual.pages import PAGES, ROOT, code_of


class Outcome(NamedTuple):
    names: dict
    printed: str
    warned: list  # the text of each ZyxcWarning


def need_opencl(monkeypatch):
    devices.use("opencl", monkeypatch)
    monkeypatch.setenv("ZYXC_BACKEND", "c")  # the page must choose the device itself


def use_one_thread(monkeypatch):
    """The page races two kernels, which other tests' threads would disturb."""
    monkeypatch.setenv("ZYXC_THREADS", "1")


def stand_in_for_the_hub(monkeypatch):
    """The download gives a small model with the inputs and the output of the real one."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        encoder (int64[B, T] input_ids, int64[B, T] attention_mask, int64[B, T] token_type_ids)
            => (float[B, T, 4] hidden) { hidden = Gather(table, input_ids) }""")
    table = np.random.default_rng(0).standard_normal((8192, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, "model.onnx")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: "model.onnx")


def check_readme(outcome):
    loss, plan = outcome.printed.split("\n", 1)
    assert float(loss) == pytest.approx(math.log(10), abs=0.5)
    assert plan.startswith("Plan for c")


def check_custom_kernels(outcome):
    first, second = outcome.names["first"], outcome.names["second"]
    assert "wrong values: on special" in outcome.warned[0]
    assert verdict(first, "peaks").startswith("rejected")
    assert verdict(second, "peaks").startswith("won")
    assert outcome.names["winner"].schedule["tile"] in (256, 1024, 4096)
    signal = np.random.default_rng(1).standard_normal((4, 8192), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.abs(signal), 256, axis=1)
    for frozen in (first, second):
        (found,) = frozen.replay([signal])
        np.testing.assert_allclose(found.numpy(), np.log(windows.max(-1)), rtol=1e-5)


def check_precision(outcome):
    names = outcome.names
    np.testing.assert_allclose(zyxc.jit(names["again"])(names["x"]), names["logits"], atol=1e-6)


def check_contributing(outcome):
    shares = outcome.names["softmin"](zyxc.Tensor([0.0, math.log(3)]), 0)
    assert shares.tolist() == pytest.approx([0.75, 0.25])


PREPARATIONS = {
    "docs/backends.md": need_opencl,
    "docs/custom-kernels.md": use_one_thread,
    "docs/onnx.md": stand_in_for_the_hub,
}
# What a page's prose promises beyond the assertions in its own code.
CHECKS = {
    "CONTRIBUTING.md": check_contributing,
    "README.md": check_readme,
    "docs/custom-kernels.md": check_custom_kernels,
    "docs/precision.md": check_precision,
}
EXPECTED_WARNINGS = {"docs/custom-kernels.md": "'peaks' was rejected"}
WITH_CODE = [page for page in PAGES if code_of(page)]


def run(page, source, monkeypatch, capsys):
    names = {"__name__": "__main__"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", zyxc.ZyxcWarning)
        try:
            if page in PREPARATIONS:
                PREPARATIONS[page](monkeypatch)
            exec(compile(code_of(source), ROOT / source, "exec"), names)
        except ModuleNotFoundError as error:
            if error.name.startswith("zyxc"):
                raise
            unavailable(f"{page} needs {error.name}")
    warned = [str(each.message) for each in caught if each.category is zyxc.ZyxcWarning]
    return Outcome(names, capsys.readouterr().out, warned)


def check(page, tmp_path, monkeypatch, capsys, source=None):
    """`source` is another edition of the page."""
    monkeypatch.chdir(tmp_path)
    outcome = run(page, source or page, monkeypatch, capsys)
    expected = EXPECTED_WARNINGS.get(page)
    assert [text for text in outcome.warned if not expected or expected not in text] == []
    if page in CHECKS:
        CHECKS[page](outcome)


@pytest.mark.parametrize("page", WITH_CODE)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    check(page, tmp_path, monkeypatch, capsys)


def test_the_tables_name_pages_with_code():
    assert {*PREPARATIONS, *CHECKS, *EXPECTED_WARNINGS} <= set(WITH_CODE)
