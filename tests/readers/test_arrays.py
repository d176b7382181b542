"""IDX files and weight files."""

import gzip
import io
import math
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.io import idx_files
from tests.io.weight_files import MATRIX, WRITERS
from tests.readers.damage import EDGES, bounded, damaged_bytes, fuzzing
from zyxc import FormatError, load_weights
from zyxc.cli.train import datasets
from zyxc.io import idx

sizes = st.integers(0, 5) | st.sampled_from([size for size in EDGES if size < 2**32])
IMAGES = idx_files.encode(np.arange(40, dtype=np.uint8).reshape(10, 2, 2))
WEIGHTS = MATRIX[:, :2].copy()
# Half a megabyte that unpacks to half a gigabyte.
ZEROS = gzip.compress(bytes(1 << 20)) * 512


@st.composite
def idx_contents(draw):
    """A sound header, and most often as many bytes as it calls for."""
    name, shape = draw(st.sampled_from(sorted(idx_files.CODES))), draw(st.lists(sizes, max_size=4))
    header = struct.pack(f">2xBB{len(shape)}I", idx_files.CODES[name], len(shape), *shape)
    count = min(math.prod(shape) * np.dtype(name).itemsize, 4096)
    return header + (draw(st.binary(min_size=1, max_size=8)) * count)[:count]


any_idx = idx_contents() | damaged_bytes(IMAGES)


@fuzzing(150)
@given(any_idx | any_idx.map(gzip.compress) | damaged_bytes(gzip.compress(IMAGES, mtime=0)))
@example(gzip.compress(struct.pack(">2xBB2I", 8, 2, 2**31, 2**31)) + ZEROS)
@example(gzip.compress(struct.pack(">2xBB1I", 8, 1, 2**32 - 1)) + ZEROS)
def test_an_idx_file_is_refused_or_read_to_the_byte(tmp_path, contents):
    (path := tmp_path / "images").write_bytes(contents)
    with bounded(FormatError):
        array = idx.read(path)
        assert idx_files.encode(array) == (gzip.decompress(contents) if contents[0] else contents)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", ["uint8", "int8", "int16", "int32"])
def test_an_undamaged_data_set_is_read(tmp_path, kind, pack):
    (tmp_path / "train-images").write_bytes(pack(IMAGES))
    (tmp_path / "train-labels").write_bytes(pack(idx_files.encode(np.arange(10).astype(kind))))
    with bounded():
        assert idx_files.encode(idx.read(tmp_path / "train-images")) == IMAGES
        found = datasets.from_idx(tmp_path)
    assert sorted([*found.training.labels, *found.held_out.labels]) == list(range(10))


@fuzzing(100)
@given(st.just(IMAGES) | any_idx, st.sampled_from(sorted(idx_files.CODES)), st.data())
def test_a_data_set_is_refused_or_can_be_trained_on(tmp_path, images, kind, data):
    count = min(int.from_bytes(images[4:8]), 50)
    labels = data.draw(st.just(idx_files.encode(np.arange(count).astype(kind))) | any_idx)
    (tmp_path / "train-images").write_bytes(images)
    (tmp_path / "train-labels").write_bytes(labels)
    with bounded(FormatError):
        found = datasets.from_idx(tmp_path)
        assert np.abs(found.training.images).max() <= 1
        assert 0 <= found.training.labels.min() <= found.training.labels.max() < found.classes


def read_whole(path):
    with bounded(FormatError):
        for tensor in load_weights(path).values():
            assert tensor.numpy().shape == tensor.shape


def assert_holds(path, array):
    with bounded():
        (tensor,) = load_weights(path).values()
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_undamaged_weights_are_read(tmp_path, write):
    write(path := tmp_path / "weights", WEIGHTS)
    assert_holds(path, WEIGHTS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@fuzzing(80)
@given(st.data())
def test_weights_are_refused_or_read(tmp_path, write, data):
    write(path := tmp_path / "weights", WEIGHTS)
    path.write_bytes(data.draw(damaged_bytes(path.read_bytes())))
    read_whole(path)


def write_zeros(path, shape, kind, unpacked_size):
    """64 bytes under any header. With `unpacked_size` they are zipped, and 0 is the true size."""
    header = {"descr": kind, "fortran_order": False, "shape": tuple(shape)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    path.write_bytes(contents := stream.getvalue() + bytes(64))
    if unpacked_size is not None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("w.npy", contents)
            archive.filelist[0].file_size = unpacked_size or len(contents)


@pytest.mark.parametrize("unpacked_size", [None, 0])
def test_an_array_of_the_size_that_it_claims_is_read(tmp_path, unpacked_size):
    write_zeros(path := tmp_path / "weights", [2, 8], "<f4", unpacked_size)
    assert_holds(path, np.zeros((2, 8), np.float32))


@fuzzing(60)
@given(
    st.lists(st.integers(-2, 3) | st.sampled_from(EDGES), max_size=3),
    st.sampled_from(["<f4", ">i8", "|b1", "|O", "<c8", "|V0"]),
    st.sampled_from([None, 0, 2**31, 2**40]),
)
@example([2**28], "<f4", 2**31)
@example([0, 2**62], "<f4", None)
def test_an_array_that_lies_about_its_size_is_refused_or_read(tmp_path, shape, kind, unpacked_size):
    write_zeros(path := tmp_path / "weights", shape, kind, unpacked_size)
    read_whole(path)


def write_gguf_with_a_list(path, kind, length, tensors):
    header = struct.pack("<4sIQQ", b"GGUF", 3, tensors, 1)
    list_field = struct.pack("<Q1sIIQ", 1, b"k", 9, kind, length)
    path.write_bytes(header + list_field + bytes(64))


def test_a_gguf_file_with_true_counts_is_read(tmp_path):
    write_gguf_with_a_list(path := tmp_path / "weights", kind=0, length=15, tensors=0)
    assert load_weights(path) == {}


@fuzzing(40)
@given(st.integers(0, 13), st.sampled_from(EDGES), st.sampled_from(EDGES))
@example(0, 2**40, 0)
def test_a_gguf_file_with_false_counts_is_refused_or_read(tmp_path, kind, length, tensors):
    write_gguf_with_a_list(path := tmp_path / "weights", kind, length, tensors)
    read_whole(path)
