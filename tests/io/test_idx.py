import gzip
import struct

import numpy as np
import pytest

from tests.io.idx_files import CODES, encode, write
from zyxc import FormatError
from zyxc.io import idx

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
LABELS = np.uint8([1, 0, 2, 1])
PLAIN = encode(IMAGES)
ZIPPED = gzip.compress(PLAIN)


@pytest.mark.parametrize("dtype", CODES)
def test_every_element_type_reads_in_native_order(tmp_path, dtype):
    write(tmp_path / "array", IMAGES.astype(dtype))
    np.testing.assert_array_equal(idx.read(tmp_path / "array"), IMAGES.astype(dtype), strict=True)


@pytest.mark.parametrize(("name", "contents"), [("a.gz", PLAIN), ("a", ZIPPED)], ids=["gz", "bare"])
def test_gzip_is_recognized_by_content(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    np.testing.assert_array_equal(idx.read(tmp_path / name), IMAGES)


HUGE = struct.pack(">2xBB3I", 8, 3, *[2**32 - 1] * 3)
DAMAGED = {
    "empty": (b"", "truncated"),
    "short header": (PLAIN[:9], "truncated"),
    "short body": (PLAIN[:-1], "needs 24 bytes and has 23"),
    "long body": (PLAIN + b"x", "goes on after"),
    "web page": (b"<html>404</html>", "not an IDX file"),
    "unknown type": (b"\0\0\x07" + PLAIN[3:], "not an IDX file"),
    "huge claim": (HUGE, "truncated"),
    "huge claim, gzipped": (gzip.compress(HUGE), "truncated"),
    "huge and empty": (struct.pack(">2xBB4I", 8, 4, 0, *[2**32 - 1] * 3), "claims the shape"),
    "too many axes": (struct.pack(">2xBB99I", 8, 99, *[1] * 99) + b"x", "claims the shape"),
    "short gzip": (ZIPPED[:-12], "damaged gzip"),
    "wrong checksum": (ZIPPED[:-8] + bytes(4) + ZIPPED[-4:], "damaged gzip"),
    "wrong stream": (ZIPPED[:10] + b"\xff" * 40, "damaged gzip"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_is_named(tmp_path, damage):
    contents, message = DAMAGED[damage]
    (tmp_path / "broken").write_bytes(contents)
    with pytest.raises(FormatError, match=f"broken .*{message}"):
        idx.read(tmp_path / "broken")


@pytest.mark.parametrize(
    ("split", "images", "labels"),
    [
        ("train", "train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"),
        ("train", "train-images.idx3-ubyte", "train-labels.idx1-ubyte"),
        ("train", "TRAIN_IMAGES.IDX", "Train_Labels.idx"),
        ("train", "MNIST/raw/train-images-idx3-ubyte", "MNIST/raw/train-labels-idx1-ubyte"),
        ("test", "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
        ("test", "t10k-images-idx3-ubyte/t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
        ("test", "emnist-letters-test-images-idx3-ubyte", "emnist-letters-test-labels-idx1-ubyte"),
    ],
)
def test_usual_names_are_found(tmp_path, split, images, labels):
    write(tmp_path / images, IMAGES)
    write(tmp_path / labels, LABELS)
    np.testing.assert_equal(idx.read_split(tmp_path, split), (IMAGES, LABELS))
    assert idx.read_split(tmp_path, "test" if split == "train" else "train") is None


def test_copies_and_litter_are_not_other_data_sets(tmp_path):
    for name in ["train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"]:
        write(tmp_path / name, IMAGES)
    write(tmp_path / "train-labels-idx1-ubyte", LABELS)
    (tmp_path / "._train-images-idx3-ubyte").write_text("macOS metadata")
    (tmp_path / "train-images-idx3-ubyte.md5").write_text("a checksum")
    np.testing.assert_equal(idx.read_split(tmp_path, "train"), (IMAGES, LABELS))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train-images": IMAGES}, "no labels file"),
        ({"train-labels": LABELS}, "no images file"),
        ({"train-images": IMAGES, "train-labels": LABELS[:3]}, "need one integer each"),
        ({"train-images": IMAGES, "train-labels": np.float32(LABELS)}, "need one integer each"),
        ({"train-images": LABELS, "train-labels": IMAGES}, "two or more axes"),
        ({"a-train-images": IMAGES, "b-train-images": IMAGES}, "several data sets"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, files, message):
    for name, array in files.items():
        write(tmp_path / name, array)
    with pytest.raises(FormatError, match=message):
        idx.read_split(tmp_path, "train")
