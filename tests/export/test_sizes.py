"""Exporting a tape whose sizes vary."""

import numpy as np
import pytest

import zyxc
from tests.export.programs import STRICT, build, exported, run, status_of
from zyxc import Dim, Tape, Tensor, nn, optim


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A training step with holes in `batch * length`, a strided output, a guard and a check."""
    table, optimizer = nn.Embedding(10, 4), optim.SGD(learning_rate=0.5)
    dims = {0: Dim('ba"tch %s\n', max=5), 1: Dim("length", max=9)}
    ids = Tensor.randint(0, 10, (2, 4)).dynamic(dims)
    with Tape(table) as tape:
        assert ids.shape[1] != 7
        rows = table(ids)
        loss = rows.square().mean()
        optimizer.update(table, tape.gradient(loss, table))
        step = tape.freeze([loss, rows.flatten(0, 1), rows[:, 1::2].half()], inputs=[ids])
    folder = exported(step, tmp_path_factory.mktemp("sizes") / "out")
    build(folder, *STRICT, "-fsanitize=address,undefined", "-fno-sanitize-recover")
    return folder


def run_at(folder, ids, sizes=None):
    (folder / "ids").write_bytes(ids.tobytes())
    return run(folder, "model.weights", *map(str, sizes or ids.shape), "ids", "0", "1", "2")


@pytest.mark.parametrize("shape", [(1, 1), (5, 9), (3, 4), (2, 9)])
def test_dense_arrays_of_any_size_give_the_bits_of_a_replay(model, shape):
    ids = np.random.default_rng(0).integers(0, 10, shape)
    result = run_at(model, ids)
    assert (result.returncode, result.stderr) == (0, "")
    for at, expected in enumerate(zyxc.load(model.with_suffix(".zyxc")).replay([ids])):
        assert (model / str(at)).read_bytes() == expected.numpy().tobytes()


@pytest.mark.parametrize(
    ("sizes", "value", "message"),
    [
        ((2, 10), 0, "Dim length is from 1 to 9, but size1 is 10"),
        ((0, 3), 0, 'Dim ba"tch %s\\n is from 1 to 5, but size0 is 0'),
        ((2, 7), 0, "test_sizes.py:18 held Dim length to length - 7 != 0, but size1 is 7"),
        ((2, 4), 0, "must hold I64[size0, size1], which is 64 bytes"),
        ((2, 3), 10, "index 10 is out of range"),
        (("2x", 3), 0, "SIZE1: length, from 1 to 9"),
    ],
)
def test_sizes_and_values_are_checked(model, sizes, value, message):
    result = run_at(model, np.full((2, 3), value), sizes)
    assert result.returncode and message in result.stderr


def test_the_weights_file_holds_no_padding(model):
    assert (model / "model.weights").stat().st_size < 64 + 4 * 64 + 10 * 4 * 4


def test_jit_exports_the_sizes_that_it_traced(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import zyxc\nf = zyxc.jit(lambda x: x * 2)\nfor n in 3, 5: f(zyxc.Tensor.ones(n))"
    )
    assert status_of(script, "-o", tmp_path / "out") == 0
    header = (tmp_path / "out" / "model.h").read_text()
    assert "MODEL_INPUT0_COUNT 5 " in header and "size0" not in header
