"""The C that reads an exported model's weights, and the text that files put into that C."""

import struct
import zlib

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zyxc
from tests.export.programs import STRICT, build, exported, run, run_on, status_of
from tests.io.tape_files import rewritten
from tests.onnx.models import parsed
from tests.readers.damage import damaged_bytes, fuzzing, texts
from zyxc import Tape, Tensor
from zyxc.export import text

HOSTILE = 'x"); */ %s%n ??/\n#error {{ 7 }} é\r#error \\'
HEADER_BYTES = 64


def lookup():
    table, rows = Tensor(np.arange(8, dtype=np.float32)), Tensor([1, 6])
    with Tape(x := Tensor.ones(2)) as tape:
        return tape.freeze([table[rows] * x])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = exported(lookup(), tmp_path_factory.mktemp("lookup") / "out")
    build(folder, "-fsanitize=address")
    return folder


def outcome(program, contents):
    (program / "changed").write_bytes(contents)
    result, (output,) = run_on(program, [np.ones(2, np.float32)], 1, weights="changed")
    if result.returncode:
        assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
        return result.stderr
    return np.fromfile(output, np.float32).tolist()


def with_body(whole, body):
    """The weights file `whole` with another body, and a header that agrees with it."""
    sealed = struct.pack("<IQ", zlib.crc32(body), len(body))
    return whole[:12] + sealed + whole[24:HEADER_BYTES] + body


def test_undamaged_weights_are_read(program):
    whole = (program / "model.weights").read_bytes()
    assert with_body(whole, whole[HEADER_BYTES:]) == whole
    assert outcome(program, whole) == [1, 6]


@fuzzing(40)
@given(st.data())
def test_damaged_weights_never_give_another_result(program, data):
    found = outcome(program, data.draw(damaged_bytes((program / "model.weights").read_bytes())))
    assert found == [1, 6] or "cannot load changed" in found


@fuzzing(40)
@given(st.data())
def test_wrong_weights_with_the_right_checksum_stay_in_bounds(program, data):
    whole = (program / "model.weights").read_bytes()
    body = data.draw(damaged_bytes(whole[HEADER_BYTES:], [*range(32), *range(64, 96)]))
    found = outcome(program, with_body(whole, body))
    if HEADER_BYTES + len(body) == len(whole):
        assert len(found) == 2 or "out of range" in found
    else:
        assert "cannot load changed" in found


@fuzzing(4)
@given(st.lists(texts.filter(lambda each: "\0" not in each), min_size=30, max_size=30))
def test_any_text_is_printed_as_it_is(tmp_path, messages):
    calls = (f'printf("%s", {text.string(each)}); // {text.string(each)}' for each in messages)
    source = [
        "#include <stdio.h>",
        "int main(void) {",
        'freopen("out", "wb", stdout);',
        *calls,
        "}",
    ]
    (tmp_path / "print.c").write_text("\n".join(source))
    build(tmp_path, "-std=c11", "-Werror=trigraphs")
    assert run(tmp_path).returncode == 0
    assert (tmp_path / "out").read_bytes() == "".join(messages).encode()


def test_a_tapes_name_and_messages_stay_text(tmp_path):
    table, at = Tensor([1.0, 2.0]).realize(), Tensor(0)
    with Tape(at) as tape:
        tape.freeze([table[at]]).save(path := tmp_path / f"{HOSTILE.replace('/', '')}.zyxc")
    rewritten(path, path, lambda tape, _: tape["program"]["checks"][0].update(message=HOSTILE))
    step = zyxc.load(path)
    assert not any("#error" in kernel.source for kernel in step.plan.kernels)
    with pytest.raises(IndexError) as raised:
        step.replay([Tensor(5)])
    assert str(raised.value) == HOSTILE

    folder = tmp_path / "out"
    assert status_of(path, "-o", folder) == 0
    build(folder, *STRICT)
    result, _ = run_on(folder, [np.int64(5)], 1)
    assert result.stderr == f"error: {HOSTILE}\n".replace("\r", "\n")


def test_so_do_the_names_in_an_onnx_model(tmp_path):
    model = parsed("net (float[2] x) => (float[2] y) <float[1] w = {3}> { y = Mul(x, w) }")
    graph, (node,) = model.graph, model.graph.node
    graph.name = node.name = HOSTILE
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name += HOSTILE
    for names in (node.input, node.output):
        names[:] = [name + HOSTILE for name in names]
    onnx.save(model, path := tmp_path / "net.onnx")
    folder = tmp_path / "out"
    assert status_of(path, "-o", folder) == 0
    build(folder, *STRICT)
    _, (output,) = run_on(folder, [np.ones(2, np.float32)], 1)
    assert np.fromfile(output, np.float32).tolist() == [3, 3]
