"""NumPy's .npy and .npz files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hushtorch.data.labels import checked_labels
from hushtorch.data.parts import Inputs, Part, RowNumbers, Split, Values, reading, require_finite
from hushtorch.data.pixels import Pixels, Transform
from hushtorch.errors import DataError
from hushtorch.wording import listed

Array = NDArray[Any]

SUFFIXES = (".npy", ".npz")
_PLAIN_ARRAYS = "Save plain arrays, as array.astype(float) or array.astype(str) gives."
_INPUT_KEYS = ("x", "data", "images", "features", "inputs", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")
_AFFIXES: dict[Split, tuple[str, ...]] = {"train": ("train", ""), "test": ("test", "val", "valid")}


def read_arrays(
    path: Path, transform: Transform, *, label: str | int | None, labelled: bool, trusted: bool
) -> dict[Split, Part]:
    arrays = load_arrays(path)
    pairs: dict[Split, tuple[Array, Array | None]] = {}
    for split, affixes in _AFFIXES.items():
        for affix in affixes:
            if split not in pairs and (inputs := _find(arrays, _INPUT_KEYS, affix)) is not None:
                pairs[split] = inputs, _find(arrays, _LABEL_KEYS, affix)
    if len(arrays) == 1:
        (only,) = arrays.values()
        is_table = labelled or label is not None
        pair = _split_table(path, only, label) if is_table else (only, None)
        pairs = {next(iter(pairs), "train"): pair}
    if not pairs or "arr_2" in arrays:
        raise DataError(
            f"{path} has the arrays {listed(list(arrays))}, and it is not clear which is which. "
            "Name them, as in numpy.savez(file, x=inputs, y=labels), or x_train, x_test and so on."
        )
    parts = {}
    for split, (inputs, labels) in pairs.items():
        origin = f"{path} ({split})" if len(pairs) > 1 else str(path)
        place = RowNumbers(origin)
        values, names = _inputs(inputs, transform, place), None
        if labelled:
            names = checked_labels(_labels(labels, len(values), origin), place, trusted=trusted)
        parts[split] = Part(origin, values, names, place)
    return parts


def load_arrays(path: Path, fix: str = _PLAIN_ARRAYS) -> dict[str, Array]:
    """`fix` ends the message for a file that has Python objects."""
    with reading(path, "a NumPy file"), path.open("rb") as file:
        if not file.peek(6).startswith((b"\x93NUMPY", b"PK\x03\x04")):
            raise ValueError("it does not start like one")
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise DataError(
                f"{path} holds Python objects, and reading those could run code. {fix}"
            ) from None
    return {key.lower(): np.asarray(array) for key, array in arrays.items()}


def _find(arrays: dict[str, Array], stems: tuple[str, ...], affix: str) -> Array | None:
    keys = (
        key.strip("_")
        for stem in stems
        for key in (f"{stem}_{affix}", f"{affix}_{stem}", stem + affix, affix + stem)
    )
    return next((arrays[key] for key in keys if key in arrays), None)


def _split_table(path: Path, table: Array, label: str | int | None) -> tuple[Array, Array | None]:
    if table.ndim != 2:
        return table, None
    width = table.shape[1]
    places = {str(at + 1 if at >= 0 else at): at for at in range(-width, width)}
    if (at := places.get(str(-1 if label is None else label))) is None:
        raise DataError(f"{path} has no column {label!r}. Give a number from 1 to {width}.")
    return np.delete(table, at, axis=1), table[:, at]


def _inputs(array: Array, transform: Transform, place: RowNumbers) -> Inputs:
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise DataError(
            f"{place.origin}: the inputs must be rows of real numbers, "
            f"and these are {array.dtype} of shape {array.shape}"
        )
    if array.dtype == np.uint8 and (images := _channels_first(array)) is not None:
        return Pixels(images, transform)
    with np.errstate(over="ignore"):
        values = array.astype(np.float32, order="C", copy=False)
    require_finite(values, lambda row, position: f"{place(row)}, value {position + 1}")
    return Values(torch.from_numpy(values[:, None] if values.ndim == 1 else values))


def _channels_first(array: Array) -> Array | None:
    if array.ndim == 3:
        return array[:, None]
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return array
    if array.ndim == 4 and array.shape[3] in (1, 3):
        return array.transpose(0, 3, 1, 2)
    return None


def _labels(array: Array | None, count: int, origin: str) -> list[object]:
    if array is None:
        raise DataError(
            f"{origin} has inputs but no labels. Save both: numpy.savez(file, x=inputs, y=labels)."
        )
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "biuf" and _is_one_hot(array):
        array = array.argmax(axis=1)
    if array.shape != (count,) or array.dtype.kind not in "biufUS":
        raise DataError(
            f"{origin} has {count} inputs, and labels of shape {array.shape} and type "
            f"{array.dtype}. Each input needs one label: a whole number or text."
        )
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "backslashreplace")
    return list((array.astype(int) if array.dtype.kind == "b" else array).tolist())


def _is_one_hot(array: Array) -> bool:
    return bool(np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all())
