"""A tokenizer's output in an .npz file: named arrays, each with a row for each text."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hushtorch.data.arrays import load_arrays
from hushtorch.errors import DataError

_SAVE = (
    'Save them as in numpy.savez(file, **tokenizer(texts, padding="max_length", '
    'return_tensors="np"), labels=labels).'
)


def read_tokens(path: Path) -> dict[str, Tensor]:
    """Whole numbers and booleans become int64, and floats float32."""
    if path.suffix.lower() != ".npz":
        raise DataError(f"{path}: tokens are read from an .npz file. {_SAVE}")
    arrays, tensors = load_arrays(path, f"Unpadded texts are saved so. {_SAVE}"), {}
    for name, array in sorted(arrays.items()):
        if not name.isidentifier() or name.startswith("arr_"):
            raise DataError(f"{path}: {name!r} is not the name of a model's argument. {_SAVE}")
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise DataError(
                f"{path}: {name} must be rows of numbers, and is {array.dtype} of shape "
                f"{array.shape}. Number any classes from 0, as the other owners do."
            )
        # NumPy wraps -100 around in silence. In one byte, what it becomes is a likely class.
        is_unsigned = name == "labels" and array.dtype.kind == "u" and array.itemsize > 1
        if is_unsigned and (array == np.iinfo(array.dtype).max - 99).any():
            raise DataError(
                f"{path}: labels is {array.dtype}, which cannot hold -100. Make the labels from "
                'input_ids.astype("int64").'
            )
        with np.errstate(over="ignore"):
            values = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, order="C")
        if not np.isfinite(values).all():
            raise DataError(f"{path}: {name} has NaN or infinity")
        tensors[name] = torch.from_numpy(values)
    sizes = {name: len(each) for name, each in tensors.items()}
    if len({*sizes.values()}) != 1:
        raise DataError(f"{path}: each array needs a row for each text, but they have {sizes}")
    return tensors
