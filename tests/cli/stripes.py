"""A data set that any network learns within a few steps."""

import numpy as np

from tests.io.idx_files import write


def write_stripes(folder, split, count, width=5):
    """Noisy images in three classes, sorted by label: 1, 4 or 7, by which row is bright."""
    rows = np.arange(count) * 3 // max(count, 1)
    images = np.random.default_rng(count).integers(0, 60, (count, 3, width), np.uint8)
    images[np.arange(count), rows] += 190
    write(folder / f"{split}-images-idx3-ubyte.gz", images)
    write(folder / f"{split}-labels-idx1-ubyte", np.uint8(3 * rows + 1))
