"""Checkpoints of several files, and tied weights."""

import json

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from zyxc import FormatError, load_weights, nn, save_weights

ARRAYS = {f"layer.{at}": np.full((2, 32), at, np.float32) for at in range(5)}
INDEX = "model.safetensors.index.json"


def assert_holds(loaded, expected):
    assert {n: t.tolist() for n, t in loaded.items()} == {
        n: t.tolist() for n, t in expected.items()
    }


def split_gguf(folder, **options):
    writer = gguf.GGUFWriter(folder / "model.gguf", "test", **options)
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


@pytest.fixture
def sharded(tmp_path):
    state = {name: torch.tensor(array) for name, array in ARRAYS.items()}
    huggingface_hub.save_torch_state_dict(state, tmp_path, max_shard_size=600)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    return tmp_path


@pytest.mark.parametrize(
    "options", [{"split_max_tensors": 2}, {"split_max_size": 256, "small_first_shard": True}]
)
def test_a_split_gguf_loads_whole_from_any_part(tmp_path, options):
    parts = split_gguf(tmp_path, **options)
    assert len(parts) > 2
    for path in (parts[0], parts[-1], tmp_path):
        assert_holds(load_weights(path), ARRAYS)


def test_a_split_gguf_that_is_not_all_there_is_refused(tmp_path):
    first, second, _ = split_gguf(tmp_path, split_max_tensors=2)
    second.unlink()
    with pytest.raises(FormatError, match=r"00002-of-00003\.gguf is missing"):
        load_weights(first)
    second.write_bytes(first.read_bytes())
    for path in (first, second.replace(tmp_path / "renamed.gguf")):
        second.write_bytes(first.read_bytes())
        with pytest.raises(FormatError, match="it is one of 3 parts"):
            load_weights(path)


def test_shards_load_by_index_or_folder(sharded):
    assert_holds(load_weights(sharded / INDEX), ARRAYS)
    assert_holds(load_weights(sharded), ARRAYS)
    assert list(load_weights(sharded, prefix="layer.")) == list("01234")
    assert len(load_weights(sharded / "model-00001-of-00003.safetensors")) == 2
    (sharded / INDEX).unlink()
    assert_holds(load_weights(sharded), ARRAYS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_saved_reads_the_same(sharded, encoding):
    index = sharded / INDEX
    index.write_text(index.read_text(), encoding, newline="\r\n")
    assert_holds(load_weights(index), ARRAYS)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(sharded, has_index):
    (sharded / "model-00001-of-00003.safetensors").unlink()
    if not has_index:
        (sharded / INDEX).unlink()
    with pytest.raises(FormatError, match=r"00001-of-00003\.safetensors is missing"):
        load_weights(sharded)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {"a": ', "it is no index of shards"),
        ("{}", "missing required field `weight_map`"),
        ('{"weight_map": {"a": "../w.safetensors"}}', "a file in the index's folder"),
        ('{"weight_map": {"a": "model-00001-of-00003.safetensors"}}', "it lists 'a', but"),
    ],
)
def test_a_bad_index_is_named(sharded, text, words):
    (sharded / INDEX).write_text(text)
    with pytest.raises(FormatError, match=words):
        load_weights(sharded)


def test_shards_that_disagree_are_refused(sharded):
    save_weights(sharded / "other.safetensors", {"layer.0": 9.0, "more": 1.0})
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"]["more"] = "other.safetensors"
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(FormatError, match=r"both .* hold 'layer\.0'"):
        load_weights(sharded)


def test_a_folder_must_hold_one_checkpoint(sharded):
    (folder := sharded / "single").mkdir()
    with pytest.raises(FormatError, match="holds no safetensors or GGUF file"):
        load_weights(folder)
    for each in (folder, sharded):
        save_weights(each / "model.safetensors", ARRAYS)
    assert_holds(load_weights(folder), ARRAYS)
    with pytest.raises(FormatError, match=r"several checkpoints: model\.safetensors, model\."):
        load_weights(sharded)


TIED_SAVERS = {
    "safetensors": lambda model, to: safetensors.torch.save_model(model, to / "w.safetensors"),
    "one file": huggingface_hub.save_torch_model,
    "shards": lambda model, to: huggingface_hub.save_torch_model(model, to, max_shard_size=50),
}


def language_model(nn, is_tied=True):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5, bias=False))
    if is_tied:
        model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("save", TIED_SAVERS.values(), ids=TIED_SAVERS)
@pytest.mark.parametrize("is_tied", [True, False])
def test_tied_weights_load_under_all_their_names(tmp_path, save, is_tied):
    theirs, ours = language_model(torch.nn), language_model(nn, is_tied)
    save(theirs, tmp_path)
    ours.load_state_dict(load_weights(tmp_path))
    assert_holds(ours.state_dict(), theirs.state_dict())
    assert_holds(load_weights(tmp_path, prefix="2."), theirs[2].state_dict())


def test_a_model_that_uses_one_name_of_tied_weights_loads_them(tmp_path):
    TIED_SAVERS["safetensors"](theirs := language_model(torch.nn), tmp_path)
    ours = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3))
    assert ours.load_state_dict(load_weights(tmp_path)) == ([], [])
    assert_holds(ours.state_dict(), theirs[:2].state_dict())


@pytest.mark.parametrize("dropped", ["0.weight", "2.weight"])
def test_a_tied_model_needs_only_one_name_as_published_files_have(dropped):
    theirs, ours = language_model(torch.nn).state_dict(), language_model(nn)
    state = {name: value for name, value in theirs.items() if name != dropped}
    assert ours.load_state_dict(state) == ([], [])
    assert_holds(ours.state_dict(), theirs)
    with pytest.raises(KeyError, match=f"missing keys '{dropped}'"):
        language_model(nn, is_tied=False).load_state_dict(state)
