"""What `zyxc export` takes from a target, what it refuses, and what it does to the folder."""

import subprocess

import onnx.parser
import pytest

import zyxc
from tests.export.programs import assert_same_bits, build, status_of
from zyxc import Tensor

HEAD = "import zyxc\nfrom zyxc import Tape, Tensor\nx = Tensor.ones(4)\n"
TWO_STEPS = """
w, other = Tensor([1.0] * 4), Tensor([10.0] * 4)
zyxc.jit(lambda x: x * other)(x)
zyxc.jit(lambda x: x * w)(x)
w.assign(w + 2)
"""
KERNEL = """
float twice(float x) { return 2 * x; }
void kernel(void **args, int thread, int threads) {
  for (int at = thread; at < 4; at += threads)
    ((float *)args[1])[at] = twice(((float *)args[0])[at]) + 1;
}
"""
CUSTOM = """
with zyxc.register_pattern("mine", lambda a: a * 2 + 1, [x], lambda match: {}, "c", force=True):
    zyxc.jit(lambda x: x * 2 + 1)(x)
"""
FORCED_BLAS = """
from zyxc.rewrites.patterns import blas
a, b = Tensor.ones(3, 4), Tensor.ones(4, 5).realize()
source = lambda match: blas._source(blas._library(), False, False, match)
with zyxc.register_pattern("forced", lambda a, b: a @ b, [a, b], source, "c", force=True):
    zyxc.jit(lambda a: a @ b)(a)
"""
X = Tensor([1.0, 2.0, 3.0, 4.0])


@pytest.fixture
def export(tmp_path, capsys):
    """Exports a script into `out`, and gives the status and all that was printed."""

    def export(script, *options, name="script.py"):
        (tmp_path / name).write_text(HEAD + script)
        status = status_of(tmp_path / name, "-o", tmp_path / "out", *options)
        return status, "".join(capsys.readouterr())

    return export


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "factor"), [((), 3), (("--step", 1), 10), (("--freezes", 1, "--tune", 0), 10)]
)
def test_the_last_step_with_the_values_that_the_script_left(export, tmp_path, options, factor):
    status, printed = export(TWO_STEPS, *options, name='a "*\\\n#error é.py')
    assert status == 0 and "(F32[4]) -> (F32[4])" in printed
    assert ("--step N chooses" in printed) == ("--freezes" not in options)
    build(tmp_path / "out")
    assert_same_bits(tmp_path / "out", [X], [X * factor])


def test_a_tape_for_another_device_is_planned_again(export, tmp_path):
    status, printed = export("zyxc.jit(lambda x: -x, device='reference')(x)")
    assert status == 0 and "runs on reference; it was planned again" in printed
    build(tmp_path / "out")
    assert_same_bits(tmp_path / "out", [X], [-X])


def test_an_assigned_input_is_reported(export, tmp_path):
    status, printed = export("zyxc.jit(lambda x: (x.assign(x + 1), x * 2)[1])(x)")
    assert status == 0 and "only if they are among its outputs" in printed
    build(tmp_path / "out")
    assert_same_bits(tmp_path / "out", [X], [(X + 1) * 2])


def test_custom_source_goes_along_and_a_library_does_not(export, tmp_path):
    folder, library = tmp_path / "out", tmp_path / "mine.so"
    assert export(CUSTOM.format(f"zyxc.Source({KERNEL!r})"))[0] == 0
    assert KERNEL in (folder / "model-custom-0.c").read_text()
    build(folder)
    assert_same_bits(folder, [X], [X * 2 + 1])

    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=KERNEL, text=True, check=True)
    status, printed = export(CUSTOM.format(f"zyxc.Binary({str(library)!r})"), "--force")
    assert status == 0 and "mine calls a prebuilt library" in printed
    assert not (folder / "model-custom-0.c").exists()
    build(folder)
    assert_same_bits(folder, [X], [X * 2 + 1])


def onnx_file(path, graph):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> graph {graph}')
    path.write_bytes(model.SerializeToString())
    return path


def test_an_onnx_model_keeps_the_order_and_names_of_its_ports(tmp_path):
    graph = """(float[n] z, float[n] "a\\\\") => (float[n] y, float[n] b) <float[1] w = {3}>
        { b = Mul(z, w)  y = Sub(b, "a\\\\") }"""
    path, folder = onnx_file(tmp_path / "net.onnx", graph), tmp_path / "out"
    assert status_of(path, "-o", folder, "--dim", "n=4") == 0
    assert 'MODEL_OUTPUT1_COUNT 4 // F32[4] "b"\n' in (folder / "model.h").read_text()
    build(folder)
    assert_same_bits(folder, [X, -X], zyxc.onnx.load(path)(X, -X))


def test_an_onnx_input_is_never_baked_in(tmp_path, capsys):
    graph = "(float[4] x, int64[1] shape) => (float[n] y) { y = Reshape(x, shape) }"
    assert status_of(onnx_file(tmp_path / "net.onnx", graph), "-o", tmp_path / "out") == 1
    assert "must become an initializer" in capsys.readouterr().err


def test_openblas_is_planned_around(export, tmp_path):
    status, printed = export(FORCED_BLAS)
    assert status == 0 and "forced calls a prebuilt library" in printed
    build(tmp_path / "out")
    assert_same_bits(tmp_path / "out", [Tensor.ones(3, 4)], [Tensor.full((3, 5), 4.0)])


def test_custom_source_that_does_not_build_alone_can_be_left_out(export, tmp_path):
    source = f"{KERNEL}int model_create = 1;"
    script = CUSTOM.format(f"zyxc.Source({source!r})")
    status, printed = export(script)
    assert status == 1 and "--disable its pattern, one of mine" in printed
    assert contents_of(tmp_path / "out") == {}
    assert export(script, "--disable", "mine")[0] == 0


@pytest.mark.parametrize(
    ("script", "options", "problem"),
    [
        ("zyxc.jit(lambda x: x.topk(2)[1])(x)", [], "cannot export argsort (script.py:4)"),
        ("with Tape() as tape:\n    tape.realize([x + 1])", [], "only realizes tapes"),
        (TWO_STEPS, ["--step", 3], "there is no step 3"),
        (TWO_STEPS, ["--name", "../up"], "must be a letter"),
        (TWO_STEPS, ["--name", "pthread"], "try another --name"),
        (TWO_STEPS, ["--disable", "nothing"], "disable names 'nothing'"),
    ],
)
def test_refusals_write_nothing(export, tmp_path, script, options, problem):
    status, printed = export(script, *options)
    assert status == 1 and problem in printed
    assert list(tmp_path.glob("out/*")) == []


def test_nothing_in_the_folder_is_lost(export, tmp_path):
    (folder := tmp_path / "out").mkdir()
    for name in ("main.c", "model.weights", "model-notes.c", "models.h"):
        (folder / name).write_text("mine")
    before = contents_of(folder)
    status, printed = export("raise SystemExit('it ran')")
    assert status == 1 and "already holds model.weights; --force" in printed
    assert export("raise SystemExit(1)", "--force")[0] == 1
    assert contents_of(folder) == before

    assert export(TWO_STEPS, "--force")[0] == 0
    after = contents_of(folder)
    assert [name for name in before if after[name] != b"mine"] == ["model.weights"]
    assert after.keys() - before == {"model.h", "model.c", "model-kernels.c", "model-main.c"}


def test_neither_the_target_nor_what_it_writes_is_replaced(export, tmp_path):
    (folder := tmp_path / "out").mkdir()
    status, printed = export(f"{TWO_STEPS}open({str(folder / 'model.h')!r}, 'w').close()")
    assert status == 1 and "already holds model.h" in printed
    status, printed = export(TWO_STEPS, "--force", name="out/model.weights")
    assert status == 1 and "would overwrite the target" in printed
    assert contents_of(folder) == {"model.h": b"", "model.weights": (HEAD + TWO_STEPS).encode()}
