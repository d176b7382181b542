"""Saved tapes: what they keep, and what they refuse."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import zyxc
from tests.io.tape_files import SAMPLES, rewritten
from tests.ops.harness import tables
from zyxc import DType, FormatError, Tape, TapeError, Tensor, ZyxcWarning, nn, optim
from zyxc.graph.interpreter import interpret
from zyxc.graph.ops import MARKERS, Op
from zyxc.graph.saved import encoding
from zyxc.plan.hooks import intercepting
from zyxc.serialization import convert, dumps, loads
from zyxc.tensor.tracing import tapefile


def training_step(**options):
    zyxc.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 3, bias=False))
    optimizer, batch = optim.Adam(learning_rate=0.1), [Tensor.randn(4, 6), Tensor([0, 2, 1, 1])]
    with Tape(model) as tape:
        loss = model(batch[0]).cross_entropy(batch[1])
        optimizer.update(model, tape.gradient(loss, model))
        return tape.freeze([loss], inputs=batch, **options), batch


def losses(step, batch, count=3):
    return [step.replay(batch)[0].item() for _ in range(count)]


def code(step):
    return [(kernel.source, kernel.schedule) for kernel in step.plan.kernels]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.zyxc"


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("ZYXC_BACKEND", "reference")


def test_a_loaded_tape_continues_with_the_same_bits(backend, path):
    step, batch = training_step()
    losses(step, batch)
    step.save(path)
    expected = losses(step, batch, 6)
    loaded = zyxc.load(path)
    first = losses(loaded, batch)
    loaded.save(path)
    assert first + losses(zyxc.load(str(path)), batch) == expected
    assert len(set(expected)) == 6


def test_loading_leaves_the_random_sequence_alone(interpreted, path):
    step, batch = training_step()
    step.save(path)
    zyxc.manual_seed(5)
    expected = Tensor.rand(3).tolist()
    zyxc.manual_seed(5)
    losses(zyxc.load(path), batch)
    assert Tensor.rand(3).tolist() == expected


@pytest.mark.parametrize("tune", [0, 2])
def test_the_plan_travels_as_data(tune, path, tmp_path, monkeypatch):
    weight, x = Tensor.randn(40, 33), Tensor.randn(17, 40)
    with Tape() as tape:
        step = tape.freeze([(x @ weight).relu()], inputs=[x], tune=tune)
    step.save(path)
    assert b"void" not in path.read_bytes() and b"ELF" not in path.read_bytes()
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "empty"))
    monkeypatch.delenv("ZYXC_TUNE")
    loaded = zyxc.load(path)
    assert loaded.plan.trials == 0 and code(loaded) == code(step)
    assert (loaded.plan.measured, loaded.plan.seconds) == (step.plan.measured, step.plan.seconds)
    assert loaded.replay([x])[0].tolist() == step.replay([x])[0].tolist()


def test_another_machine_plans_again(path, empty_cache, monkeypatch):
    def move(tape, _):
        for record in tape["records"]:
            record["device"]["fingerprint"] = "another chip"

    rewritten(SAMPLES / "adam_2.zyxc", path, move)
    assert not any(kernel.measured for kernel in zyxc.load(path).plan.kernels)
    monkeypatch.delenv("ZYXC_TUNE")
    assert zyxc.load(path).plan.trials > 0


def test_a_plan_that_does_not_compute_the_program_is_not_used(path, tmp_path, monkeypatch):
    x = Tensor.ones(5, 5)
    with Tape(x) as tape:
        tape.freeze([(x @ x).sum(0) @ x]).save(path)
    monkeypatch.setenv("ZYXC_CACHE", str(tmp_path / "empty"))
    rewritten(path, path, lambda tape, _: tape["records"][-1]["outcome"]["choices"].pop(0))
    assert zyxc.load(path).replay([x])[0].tolist() == [125.0] * 5


def test_the_samples_still_load(backend):
    step = zyxc.load(SAMPLES / "adam_2.zyxc")
    assert losses(step, [Tensor([1.0])], 2) == pytest.approx([0.8, 0.7])


def test_every_op_has_a_sample_that_still_gives_its_values(interpreted):
    seen = {Op.DATA, *MARKERS}
    for sample in SAMPLES.glob("every_op_*.zyxc"):
        given, expected = (
            zyxc.load_weights(sample.with_suffix(".safetensors"), prefix)
            for prefix in ("inputs.", "outputs.")
        )
        outputs = zyxc.load(sample).replay([given[name] for name in sorted(given, key=int)])
        assert len(outputs) == len(expected)
        for at, output in enumerate(outputs):
            wanted = expected[str(at)]
            assert output.dtype is wanted.dtype
            np.testing.assert_allclose(output.float().numpy(), wanted.float().numpy(), 1e-6)
        seen |= {step.op for step in tapefile.read(sample).program.instructions}
    assert seen == set(Op)


@pytest.mark.parametrize(("reader", "suffix"), [("load", "zyxc"), ("load_weights", "safetensors")])
def test_bf16_is_read_by_a_process_that_has_not_met_it(interpreted, reader, suffix):
    program = f"import sys, zyxc; zyxc.{reader}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, SAMPLES / f"every_op_2.{suffix}"], check=True)


def test_whatever_the_ops_trace_is_read_back(interpreted):
    def round_trip(planner, program, options):
        saved = loads(dumps(encoding.encoded(program)), encoding.SavedProgram)
        assert encoding.decoded(saved) == program
        return planner(program, options)

    for row in (row for rows in tables().values() for row in rows if row.frozen):
        inputs = list(map(Tensor, row.arrays))
        with intercepting(round_trip), Tape() as tape:
            tape.freeze(row.traced(tape, inputs), inputs=inputs)


def test_empty_scalar_lazy_and_written_tensors(backend, path):
    x, last, scale = Tensor([1.0, 2.0]), Tensor.zeros(2), Tensor(2.0) + 1
    nothing, count = Tensor(np.zeros((0, 3), np.float32)), Tensor(0)
    with Tape() as tape:
        x.assign(x * scale)
        last.assign(x)
        count.assign(count + 1)
        tape.freeze([x, nothing, count], inputs=[x]).save(path)
    loaded = zyxc.load(path)
    loaded.replay([x])
    assert [each.tolist() for each in loaded.replay([x])] == [[3, 6], [], 2]
    assert (x.tolist(), count.item()) == ([1, 2], 0)


def test_on_an_open_tape_it_keeps_its_checks_and_refuses_a_gradient(interpreted, path):
    x, at, scale, count = Tensor([1.0, 2.0]), Tensor(1), Tensor(5.0), Tensor(0)
    with Tape() as tape:
        count.assign(count + 1)
        tape.freeze([(x.detach() * x)[at], count], inputs=[x, at]).save(path)
    loaded = zyxc.load(path)
    with Tape() as tape:
        square, calls = loaded.replay([x, at])
        with pytest.raises(TapeError, match="through a loaded tape"):
            tape.gradient(square * scale, [x])
        outer = tape.freeze([*tape.gradient(square * scale, [scale]), calls], inputs=[x, at])
    assert [each.item() for each in outer.replay([x, at])] == [4, 1]
    with pytest.raises(IndexError, match="index 7 is out of range"):
        outer.replay([x, Tensor(7)])
    assert [each.item() for each in outer.replay([x, Tensor(0)])] == [1, 2]


def test_the_device_and_disabled_rules_are_kept_where_they_exist(path):
    x = Tensor([1.0])
    with (
        zyxc.register_rule("twice", lambda a: a + a, lambda a: a * 2, example=[x]),
        Tape(x) as tape,
    ):
        tape.freeze([x + x], device="reference", disable=["twice"]).save(path)
    assert zyxc.load(path).plan.device == "reference"
    assert zyxc.load(path, device="c").plan.device == "c"
    with pytest.warns(ZyxcWarning, match="'abacus', which is not here"):
        loaded = zyxc.load(rewritten(path, path, lambda tape, _: tape.update(device="abacus")))
    assert loaded.replay([x])[0].item() == 2


@pytest.mark.parametrize(("version", "remedy"), [("1", "save it again"), ("99", "upgrade")])
def test_an_unsupported_format_is_refused_by_name_and_left_untouched(path, version, remedy):
    rewritten(SAMPLES / "adam_2.zyxc", path, lambda _, metadata: metadata.update(zyxc_tape=version))
    before = path.read_bytes()
    with pytest.raises(FormatError, match=rf"step\.zyxc: .* of format '?{version}.*{remedy}"):
        zyxc.load(path)
    assert path.read_bytes() == before


def test_other_files_are_named_for_what_they_are(path):
    with pytest.raises(FileNotFoundError):
        zyxc.load(path)
    with pytest.raises(FormatError, match=r"zyxc\.load_weights"):
        zyxc.load(SAMPLES / "every_op_2.safetensors")
    for contents in (b"", b"\x80\x04pickle", b"print('a script')"):
        path.write_bytes(contents)
        with pytest.raises(FormatError, match="did not write it"):
            zyxc.load(path)


def test_any_truncation_or_flipped_bit_is_noticed(interpreted, path):
    whole = (SAMPLES / "adam_2.zyxc").read_bytes()
    for at in [*range(16), *range(16, len(whole), 29), *range(len(whole) - 32, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(FormatError, match=r"cannot load .*step\.zyxc"):
                zyxc.load(path)


ODD_VALUES = [-1, 0, 1, 2, 3, 7, 2**40, 2**70, 0.5, True, None, [], [0], [1, 0], {}, "add", "*/ x"]


def test_a_changed_program_is_refused_or_is_sound():
    """Sound means that each value has the type that its instruction claims."""
    text = dumps(encoding.encoded(tapefile.read(SAMPLES / "every_op_2.zyxc").program))
    chance, refused = random.Random(0), 0
    for _ in range(600):
        data = json.loads(text)
        holder = chance.choice([step for step in data["steps"] if len(step) > 4] + data["checks"])
        key = chance.choice(list(holder))
        if isinstance(holder[key], list) and holder[key] and chance.random() < 0.7:
            holder, key = holder[key], chance.randrange(len(holder[key]))
        holder[key] = chance.choice(ODD_VALUES)
        try:
            program = encoding.decoded(convert(data, encoding.SavedProgram))
        except FormatError:
            refused += 1
            continue
        steps = program.instructions
        if max(np.prod(step.shape, dtype=float) for step in steps) < 1e6:
            everything = type(program)(steps, program.input_count, tuple(range(len(steps))))
            inputs = [np.ones(each.shape, each.dtype.numpy) for each in program.inputs]
            types = [(each.shape, each.dtype) for each in interpret(everything, inputs)]
            assert types == [(step.shape, step.dtype.numpy) for step in steps]
    assert 400 < refused < 600


def test_a_tape_too_large_for_the_machine_is_refused_before_it_is_planned(path):
    def enlarge(tape, _):
        program = tape["program"]
        program["outputs"] = [len(program["inputs"]) + len(program["steps"])]
        huge = {"op": "constant", "of": [], "shape": [2**47], "dtype": DType.F64.value, "bits": 0}
        program["steps"].append(huge)

    with pytest.raises(MemoryError, match="this machine has"):
        zyxc.load(rewritten(SAMPLES / "adam_2.zyxc", path, enlarge))


def test_a_failed_save_leaves_the_old_file(interpreted, path, monkeypatch):
    def fail(_, temporary, __):
        temporary.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    step = zyxc.load(shutil.copyfile(SAMPLES / "adam_2.zyxc", path))
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match=r"No space left.*step\.zyxc"):
        step.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == (SAMPLES / "adam_2.zyxc").read_bytes()
