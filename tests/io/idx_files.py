import gzip
import struct

import numpy as np

CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def encode(array):
    header = struct.pack(f">2xBB{array.ndim}I", CODES[array.dtype.name], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = encode(np.asarray(array))
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
