import collections
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

import zyxc
from zyxc import Tape, Tensor
from zyxc.cli import main

HOSTILE = "</pre></title></script><img src=x onerror=alert(1)>\"'&amp;{{ 7*7 }}"
SCRIPT = f"""
import zyxc
from zyxc import Tape, Tensor

REMARK = {HOSTILE!r}
BODY = "if (!thread) for (int i = 0; i < 64; i++) ((float *)args[1])[i] = -((float *)args[0])[i];"
SOURCE = "/* " + REMARK + " */ void kernel(void **args, int thread, int threads) {{" + BODY + "}}"
x, w = Tensor.ones(8, 8), Tensor.ones(8, 8)
with zyxc.register_pattern("own", lambda a: -a, [x], lambda m: zyxc.Source(SOURCE), force=True):
    with Tape(x) as tape:
        y = (-(x @ w)).exp()  # {HOSTILE} \x1b[2J
        tape.freeze([y])
with Tape(x) as tape:
    tape.realize([x.tanh()])
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = collections.Counter(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def explain(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["explain", *map(str, arguments)])
    return stop.value.code


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "<img src=y> \"é'.py"
    path.write_text(SCRIPT)
    return path


@pytest.fixture(scope="module")
def written(script):
    path = script.with_name("page.html")
    assert explain(script, "--html", path) == 0
    return path


def test_names_and_source_stay_text(script, written):
    page = Page(written.read_text())
    assert (page.tags["img"], page.tags["script"], page.tags["article"]) == (0, 1, 2)
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    for text in ("own F32[8, 8]", f"/* {HOSTILE} */", f"# {HOSTILE}", f"{script.name}:11"):
        assert text in page.text


def test_the_page_refers_to_nothing_outside_itself(written):
    text = written.read_text()
    assert [v for name, v in Page(text).attributes if name in ("src", "href")] == ["data:,"]
    assert not re.search(r"https?://|url\(|@import", text)
    assert "default-src 'none'" in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_runs_the_script_and_nothing_else(written, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    page = Page(subprocess.check_output([*command, written.as_uri()], text=True, timeout=120))
    classes = collections.Counter(value for name, value in page.attributes if name == "class")
    assert (classes["card chosen"], classes["box chosen"], page.tags["img"]) == (2, 1, 0)
    assert classes["keyword"] > 0
    assert f"/* {HOSTILE} */" in page.text


def test_the_text_has_each_plan_and_no_control_characters(script):
    output = subprocess.check_output([sys.executable, "-m", "zyxc", "explain", script], text=True)
    assert output.count("Where the time goes") == 2
    assert f"from {script.name}:11: y = (-(x @ w)).exp()" in output
    assert f"from {script.name}:14: tape.realize([x.tanh()])" in output
    assert "\\x1b[2J" in output
    assert "\x1b" not in output


def test_the_target_is_never_overwritten(script, capsys):
    assert explain(script, "--html", script) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert script.read_text() == SCRIPT


def in_notebook(frozen):
    frame = Page(frozen._repr_html_())
    assert frame.tags == {"iframe": 1}
    return Page(dict(frame.attributes)["srcdoc"])


def test_a_notebook_shows_a_tuned_plan_with_its_curve(empty_cache):
    a = Tensor.ones(96, 96)
    with Tape(a) as tape:
        frozen = tape.freeze([(a @ a).softmax(1)], tune=6)
    page = in_notebook(frozen)
    charts = {value for name, value in page.attributes if name == "aria-label"}
    assert charts >= {"Roofline", "Memory timeline", "Tuning curve"}
    assert "no rule could add anything" in page.text
    assert all(kernel.source in page.text for kernel in frozen.plan.kernels)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: [x], "copy"),
        (lambda x: [x.to(zyxc.DType.I32) + 1], "0 FLOP"),
        (lambda x: [zyxc.linalg.inv(x)], "inv"),
        (lambda x: [x[:0]], "0 kernels"),
    ],
)
def test_odd_plans_have_a_page(function, text, backend):
    x = Tensor.eye(4)
    with Tape(x) as tape:
        page = in_notebook(tape.freeze(function(x)))
    assert ("through NumPy" if backend == "reference" else text) in page.text


def test_a_saved_tape_is_explained_without_lines(tmp_path, capsys):
    x = Tensor.ones(4, 6)
    with Tape(x) as tape:
        tape.freeze([x.exp()]).save(tmp_path / "step.zyxc")
    assert explain(tmp_path / "step.zyxc") == 0
    assert re.search(r"#1 exp F32\[4, 6\].*No source lines", capsys.readouterr().out, re.DOTALL)
