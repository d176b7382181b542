"""Saved tapes whose sizes vary, and the commands that read them."""

import numpy as np
import pytest

import zyxc
from tests.io.tape_files import SAMPLES, rewritten
from tests.sizes.test_ops import GENERAL
from tests.sizes.test_ops import _varying as varying
from zyxc import Dim, FormatError, ShapeError, Tape, Tensor
from zyxc.cli import main
from zyxc.graph.saved import encoding
from zyxc.serialization import dumps, loads


def function(x, count):
    count.assign(count + x.shape[0])
    padded = Tensor.cat([x, x[:, 1::2]], 1)[:, -3:]
    last, _ = zyxc.scan(lambda h, e: (h.tanh() + e, None), x[0], x)
    return [padded.mean(1), last, x.unfold(1, 2, 1).flatten() / x.shape[1], count + 0]


def frozen(**options):
    x = Tensor.ones(3, 4).dynamic({0: Dim("batch", max=6), 1: Dim("length", min=2, max=9)})
    count = Tensor(0)
    with Tape(x) as tape:
        assert x.shape[1] != 7
        return tape.freeze(function(x, count), inputs=[x], **options)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    frozen(device="reference").save(path := tmp_path_factory.mktemp("saved") / "step.zyxc")
    return path


def assert_right(step):
    count = Tensor(0)
    for shape in (6, 9), (1, 2), (4, 5):
        x = Tensor.randn(*shape)
        for found, wanted in zip(step.replay([x]), function(x, count), strict=True):
            np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-5, 1e-6)


def test_a_loaded_tape_has_the_same_plan_and_takes_every_size(tmp_path):
    (step := frozen()).save(tmp_path / "step.zyxc")
    loaded = zyxc.load(tmp_path / "step.zyxc")
    assert [x.source for x in loaded.plan.kernels] == [x.source for x in step.plan.kernels]
    assert_right(loaded)


def test_the_verifier_accepts_what_ops_give():
    for function_of, *arrays in list(GENERAL.values())[::3]:
        program = varying(function_of, arrays).frozen._trace.program()
        loaded = encoding.decoded(loads(dumps(encoding.encoded(program)), encoding.SavedProgram))
        assert loaded == program


def test_the_sample_opens():
    assert_right(zyxc.load(SAMPLES / "varying_3.zyxc", device="reference"))


def test_ranges_and_guards_outlast_a_second_save(path, tmp_path):
    zyxc.load(path).save(tmp_path / "again.zyxc")
    step = zyxc.load(tmp_path / "again.zyxc")
    with pytest.raises(ShapeError, match="Dim length is from 2 to 9"):
        step.replay([Tensor.ones(2, 1)])
    with pytest.raises(ShapeError, match=r"replay: test_saved.py:\d+ held Dim length"):
        step.replay([Tensor.ones(2, 7)])


def changed(path, folder, change):
    return rewritten(path, folder / "changed.zyxc", lambda tape, _: change(tape["program"]))


def test_the_file_that_a_guard_names_is_not_read(path, tmp_path):
    (private := tmp_path / "private").write_text("not for the message")
    named = changed(path, tmp_path, lambda x: x["guards"][0].update(file=str(private), line=1))
    with pytest.raises(ShapeError) as raised:
        zyxc.load(named).replay([Tensor.ones(2, 7)])
    assert "private:1" in str(raised.value) and "not for" not in str(raised.value)


def sized(*terms):
    return lambda x: x["inputs"][0]["shape"].__setitem__(
        0, [{"times": c, "of": x} for c, x in terms]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["dims"][0].update(max=2), "min <= example <= max"),
        (lambda x: x["dims"][0].update(max=2**50), "at most 2\\^50 bytes"),
        (lambda x: x.pop("dims"), "names Dim 0"),
        (lambda x: x["guards"][0].update(test="=="), "hold for the examples"),
        (lambda x: x["guards"][0].update(test="fixed"), "guards"),
        (sized((-1, [0])), "negative"),
        (sized((2**62, [0])), "64 bits"),
        (sized((1, [{"op": "//", "left": 3, "right": 0}])), "divided"),
        (sized((1, [1]), (-1, [])), "does not give"),  # the same for the examples only
    ],
)
def test_unsound_sizes_are_refused(path, tmp_path, change, message):
    with pytest.raises(FormatError, match=message):
        zyxc.load(changed(path, tmp_path, change))


def test_explain_describes_the_padded_plan_with_the_users_lines(tmp_path, capsys):
    script = tmp_path / "script.py"
    script.write_text(
        "import zyxc\n"
        "x = zyxc.Tensor.ones(3, 8).dynamic({0: zyxc.Dim('batch', max=64)})\n"
        "with zyxc.Tape(x) as tape:\n"
        "    y = x.mean(0) + x.amax(0)\n"
        "    z = y[:, None] @ y[None] @ x.T\n"
        "    tape.freeze([z])\n"
    )
    for options in ([], ["--html", str(tmp_path / "page.html")]):
        with pytest.raises(SystemExit, match="0"):
            main(["explain", str(script), *options])
    text = capsys.readouterr().out
    assert (
        "batch from 1 to 64" in text
        and "batch from 1 to 64" in (tmp_path / "page.html").read_text()
    )
    products = [x for x in text.splitlines() if "matmul 8×" in x and "modelled" in x]
    assert products and all("script.py:5" in line for line in products)
    assert "script.py:5: z = " in text
