import os
import pickle
import shutil
import sys
import tracemalloc

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import zyxc
from tests.io.weight_files import MATRIX, WRITERS, write_gguf, write_npy, write_npz
from zyxc import DType, FormatError, Tensor, load_weights, nn, save_weights
from zyxc.io import weights

every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.data"


@pytest.fixture
def lazily(monkeypatch):
    """Treat every file as a large one."""
    monkeypatch.setattr(weights, "_BYTES_READ_AT_ONCE", 0)


@pytest.mark.parametrize("dtype", DType)
def test_every_dtype_keeps_its_bits(path, dtype):
    raw = np.random.default_rng(0).integers(2 if dtype is DType.Bool else 256, size=48)
    array = raw.astype(np.uint8).view(dtype.numpy).reshape(2, -1)
    saved = {"a.b/ü": array, "scalar": array[0, 0], "empty": array[:0], "view": array.T}
    save_weights(path, {name: Tensor(value) for name, value in saved.items()})
    loaded = load_weights(str(path))
    assert loaded.keys() == saved.keys()
    for name, value in saved.items():
        assert (loaded[name].shape, loaded[name].dtype) == (value.shape, dtype)
        assert loaded[name].numpy().tobytes() == value.tobytes()


def test_files_pass_between_pytorch_and_zyxc(path):
    theirs, ours = torch.nn.Linear(3, 2).bfloat16(), nn.Linear(3, 2)
    safetensors.torch.save_file(theirs.state_dict(), path)
    ours.load_state_dict(load_weights(path))
    save_weights(path, ours)
    assert safetensors.torch.load_file(path)["weight"].tolist() == theirs.weight.tolist()
    assert safetensors.safe_open(path, "numpy").metadata() == {"format": "pt", "zyxc_format": "1"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hugging_face_loads_what_zyxc_saves(tmp_path, dtype):
    theirs, again = (torch.nn.Linear(3, 2, dtype=dtype) for _ in range(2))
    save_weights(path := tmp_path / "model.safetensors", theirs)
    huggingface_hub.load_torch_model(again, tmp_path, strict=True)
    assert torch.equal(again.weight, theirs.weight)
    found = huggingface_hub.load_state_dict_from_file(path)["bias"]
    assert found.dtype is dtype and torch.equal(found, theirs.bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_pytorchs_own_tensors_load(dtype):
    weight = torch.tensor([[1.5, -0.25], [448.0, 0.0], [3.0, 2.0]]).to(dtype).T
    bias = torch.nn.Parameter(torch.tensor([1.0, -2.0]).to(dtype))
    (ours := nn.Linear(3, 2)).load_state_dict({"weight": weight, "bias": bias})
    assert ours.weight.tolist() == [[1.5, 448.0, 3.0], [-0.25, 0.0, 2.0]]
    assert ours.bias.tolist() == [1.0, -2.0]


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_every_8_bit_float_is_widened_exactly(path, kind):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}"))
    safetensors.torch.save_file({"w": every.reshape(16, 16), "b": torch.ones(2)}, path)
    loaded, expected = load_weights(path), every.float().numpy()
    assert (loaded["w"].dtype, loaded["w"].shape) == (DType.F32, (16, 16))
    found, is_number = loaded["w"].numpy().ravel(), ~np.isnan(expected)
    assert found[is_number].tobytes() == expected[is_number].tobytes()
    assert np.isnan(found[~is_number]).all() and loaded["b"].tolist() == [1, 1]


def write_complex_safetensors(path):
    odd = torch.ones(2, dtype=torch.complex64)
    safetensors.torch.save_file({"weight": torch.tensor(MATRIX), "bias": odd}, path)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (write_complex_safetensors, "'bias' has the type C64"),
        (lambda path: np.savez(path, weight=MATRIX, bias=[{}, {}]), "'bias' holds pickled objects"),
        (lambda path: np.savez(path, weight=MATRIX, bias=["a", "b"]), "'bias' has the type <U1"),
    ],
)
@pytest.mark.parametrize("at_once", [0, 1 << 20])
def test_a_tensor_that_cannot_be_read_fails_when_used(tmp_path, monkeypatch, write, words, at_once):
    monkeypatch.setattr(weights, "_BYTES_READ_AT_ONCE", at_once)
    write(path := tmp_path / "w.npz")
    loaded, model = load_weights(path), nn.Linear(32, 2, bias=False)
    model.load_state_dict(loaded, strict=False)
    assert model.weight.tolist() == MATRIX.tolist()
    for use in (loaded["bias"].numpy, lambda: nn.Linear(32, 2).load_state_dict(loaded)):
        with pytest.raises(FormatError, match=words):
            use()


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 4), lambda: nn.Conv1d(5, 4, 3)])
def test_a_quantized_state_does_not_load_into_the_float_model(path, make):
    model = make()
    save_weights(path, zyxc.quantize(model, [Tensor.randn(2, 5, 8)]))
    before = model.weight.tolist()
    with pytest.raises(FormatError, match=r"weight is quantized.*zyxc\.quantize"):
        model.load_state_dict(load_weights(path), strict=False)
    assert model.weight.tolist() == before


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_nor_do_8_bit_floats_without_their_scales(path, scale):
    state = {"weight": torch.ones(1, 2).to(torch.float8_e4m3fn), scale: torch.tensor(0.01)}
    safetensors.torch.save_file(state, path)
    with pytest.raises(FormatError, match=f"weight is quantized.*{scale}"):
        nn.Linear(2, 1).load_state_dict(load_weights(path), strict=False)


def test_nor_do_other_bytes_but_wider_integers_do():
    model = nn.Linear(2, 1, bias=False)
    with pytest.raises(zyxc.DTypeError, match=r"is U8.*cast it with \.float\(\)"):
        model.set_params([np.uint8([[1, 200]])])
    model.load_state_dict({"weight": [[1, 200]]})
    assert model.weight.tolist() == [[1.0, 200.0]]


def test_nested_names_and_prefixes(path):
    save_weights(path, {"model": nn.LayerNorm(1), "notes": {"epoch": 3, "loss": 0.1}})
    assert list(load_weights(path)) == ["model.bias", "model.weight", "notes.epoch", "notes.loss"]
    notes = load_weights(path, "notes.")
    assert {name: value.item() for name, value in notes.items()} == {"epoch": 3, "loss": 0.1}
    with pytest.raises(FormatError, match=r"start with 'model\.', 'notes\.'"):
        load_weights(path, "optimizer.")
    save_weights(path, {})
    assert load_weights(path) == {}


@every_format
def test_the_contents_tell_the_format(path, write):
    write(path, MATRIX)
    assert load_weights(path)["w"].tolist() == MATRIX.tolist()


@pytest.mark.parametrize("write", [write_npy, write_npz])
@pytest.mark.parametrize(
    "array", [np.asfortranarray(MATRIX), MATRIX.astype(">f8"), MATRIX[:0], MATRIX > 1, np.int8(3)]
)
def test_numpy_layouts(path, write, array):
    write(path, array)
    loaded = load_weights(path)["w"]
    assert (loaded.shape, loaded.tolist()) == (array.shape, array.tolist())


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("F16", DType.F16), ("BF16", DType.BF16), ("Q8_0", DType.F32), ("Q4_0", DType.F32)],
)
def test_gguf_types(path, kind, dtype):
    kind = gguf.GGMLQuantizationType[kind]
    stored = gguf.quantize(MATRIX, kind)
    write_gguf(path, stored, kind)
    loaded = load_weights(path)["w"]
    assert loaded.dtype is dtype
    assert loaded.float().tolist() == gguf.dequantize(stored, kind).tolist()


def test_big_endian_gguf(path):
    write_gguf(path, MATRIX, endianess=gguf.GGUFEndian.BIG)
    assert load_weights(path)["w"].tolist() == MATRIX.tolist()


def test_gguf_names_its_extra(path, monkeypatch):
    write_gguf(path, MATRIX)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(FormatError, match=r"\.\[gguf\]"):
        load_weights(path)


@every_format
def test_a_large_file_is_read_only_when_needed(path, write):
    write(path, np.ones((5, 1 << 20), np.float32))
    tracemalloc.start()
    try:
        loaded = load_weights(path)["w"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    assert loaded.shape == (5, 1 << 20)
    assert loaded.numpy().all()


@every_format
def test_tensors_outlive_their_file(path, write, lazily):
    write(path, MATRIX)
    first, second = load_weights(path), load_weights(path)
    save_weights(path, {"w": first["w"] + 1})
    assert load_weights(path)["w"].tolist() == (MATRIX + 1).tolist()
    path.unlink()
    assert second["w"].tolist() == MATRIX.tolist()


@every_format
def test_a_small_file_may_be_overwritten_in_place(path, write):
    write(path, MATRIX)
    loaded = load_weights(path)
    path.write_bytes(b"")
    assert loaded["w"].tolist() == MATRIX.tolist()


@every_format
@pytest.mark.parametrize("rows", [0, 2])
def test_a_large_file_overwritten_in_place_is_noticed(path, write, rows, lazily):
    write(path, MATRIX)
    os.utime(path, (0, 0))
    loaded, model = load_weights(path), nn.Linear(32, 2)
    before = model.bias.tolist()
    write(path, -MATRIX[:rows])
    with pytest.raises(FormatError, match="written to after load_weights, before 'w' was read"):
        model.load_state_dict({"bias": Tensor.ones(2), "weight": loaded["w"]})
    assert model.bias.tolist() == before


@every_format
def test_so_is_a_write_through_a_memory_map(path, write, lazily):
    write(path, MATRIX)
    mapped = np.memmap(path, np.uint8, "r+")
    mapped[:] = mapped  # Only the first write to a page changes the file's date.
    loaded = load_weights(path)["w"]
    mapped[len(mapped) // 2 : -24] ^= 1
    with pytest.raises(FormatError, match=r"written to after|damaged"):
        loaded.numpy()


@every_format
def test_and_a_copy_that_keeps_the_date(path, write, lazily):
    write(path, MATRIX)
    write(other := path.with_name("other"), -MATRIX)
    shutil.copystat(path, other)
    loaded = load_weights(path)["w"]
    shutil.copy2(other, path)
    with pytest.raises(FormatError, match=r"written to after|damaged"):
        loaded.numpy()


def test_a_loaded_model_no_longer_needs_the_file(path, lazily):
    save_weights(path, {"weight": MATRIX})
    model = nn.Linear(32, 2, bias=False)
    model.load_state_dict(load_weights(path))
    path.write_bytes(b"")
    assert model.weight.tolist() == MATRIX.tolist()


@every_format
def test_truncation_anywhere_is_found_on_loading(path, write, lazily):
    write(path, MATRIX)
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(FormatError, match=r"w\.data.*truncated"):
            load_weights(path)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: torch.save({"w": torch.ones(1)}, path), "is a pickle"),
        (lambda path: path.write_bytes(pickle.dumps({"w": MATRIX})), "is a pickle"),
        (lambda path: write_npy(path, np.array([{}])), "pickled objects"),
        (lambda path: write_npy(path, np.array([1j])), "has the type complex128"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "no safetensors, .npy, .npz or GGUF"),
        (lambda path: safetensors.numpy.save_file({}, path, {"zyxc_format": "3"}), "version 3"),
    ],
)
def test_other_files_are_named_for_what_they_are(path, write, words):
    write(path)
    with pytest.raises(FormatError, match=words):
        load_weights(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(arrays, temporary, metadata):
        temporary.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    save_weights(path, {"w": MATRIX})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left.*w\.data"):
        save_weights(path, {"w": -MATRIX})
    assert list(path.parent.iterdir()) == [path]
    assert load_weights(path)["w"].tolist() == MATRIX.tolist()


def test_saving_keeps_links_and_permissions(path, tmp_path):
    link, ordinary = tmp_path / "link", tmp_path / "ordinary"
    link.symlink_to(path)
    ordinary.touch()
    save_weights(link, {"w": MATRIX})
    assert link.is_symlink()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    save_weights(path, {"w": MATRIX})
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("name", "contents", "error", "words"),
    [
        ("w.npz", {"w": MATRIX}, FormatError, "writes only safetensors"),
        ("w", [MATRIX], zyxc.DTypeError, "got list"),
        ("w", {1: MATRIX}, zyxc.DTypeError, "names must be text"),
        ("w", {"note": "text"}, zyxc.DTypeError, "save_weights: note"),
        ("w", {"a.b": 1, "a": {"b": 2}}, FormatError, "'a.b' is already taken"),
        ("absent/w", {"w": MATRIX}, FileNotFoundError, "absent/w"),
    ],
)
def test_mistakes_in_saving_are_named(tmp_path, name, contents, error, words):
    with pytest.raises(error, match=words):
        save_weights(tmp_path / name, contents)
    assert list(tmp_path.iterdir()) == []
