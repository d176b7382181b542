"""Writing one array in each format that `load_weights` reads."""

import gguf
import numpy as np
import safetensors.numpy

MATRIX = np.arange(64, dtype=np.float32).reshape(2, 32) / 8


def write_npy(path, array):
    with path.open("wb") as file:
        np.save(file, array)


def write_npz(path, array, save=np.savez):
    with path.open("wb") as file:
        save(file, w=array)


def write_gguf(path, array, kind=None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_tensor("w", array.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WRITERS = {
    "safetensors": lambda path, array: path.write_bytes(safetensors.numpy.save({"w": array})),
    "npy": write_npy,
    "npz": write_npz,
    "compressed": lambda path, array: write_npz(path, array, np.savez_compressed),
    "gguf": write_gguf,
}
