"""From a LEAF user's x and y to tensors, for the sets of numbers, characters and images."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushtorch.data.images import ImageFiles
from hushtorch.data.labels import class_name
from hushtorch.data.pixels import Transform
from hushtorch.data.trees import FileTree
from hushtorch.errors import DataError
from hushtorch.extras import require_extra
from hushtorch.federated.client_data import Pair
from hushtorch.federated.clients.alphabet import ALPHABET, encoded
from hushtorch.federated.clients.leaf_files import User

_MOST_CLASSES = 100_000  # A larger label is a mistake, and would make the model too large.


class Reader:
    """`read` gives a user's samples in a compact form, which `expand` makes ready for a model."""

    overlap = 0
    vocabulary: tuple[str, ...] | None = None

    def __init__(self, classes: int | None) -> None:
        self.classes, self._limit = classes, classes or _MOST_CLASSES

    def read(self, user: User) -> Pair:
        raise NotImplementedError

    def expand(self, x: Tensor, y: Tensor) -> Pair:
        return x, y

    def labels(self, user: User) -> Tensor:
        numbers = []
        for sample, label in enumerate(user.y):
            name = str(int(label)) if isinstance(label, int) else class_name(label)
            if not name.removeprefix("-").isdecimal():
                raise user.error(f"the label {label!r:.40} is not a class's number", sample)
            if not 0 <= int(name) < self._limit:
                span = f"the classes are 0 to {self._limit - 1}"
                raise user.error(f"the label {label!r:.40} is out of range: {span}", sample)
            numbers.append(int(name))
        self.classes = max(self.classes or 0, max(numbers) + 1)
        return torch.tensor(numbers)


class Numbers(Reader):
    def __init__(self, classes: int | None, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(classes)
        self._shape = shape

    def read(self, user: User) -> Pair:
        values = _as_floats(user.x)
        if values is None or self._shape not in (None, values.shape[1:]):
            raise self._fault(user)
        self._shape = values.shape[1:]
        if not (finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
            cause = "x has a value that is null, NaN, infinite or too large for float32"
            raise user.error(cause, int(finite.argmin()))
        return torch.from_numpy(values), self.labels(user)

    def _fault(self, user: User) -> DataError:
        shapes = [None if (row := _as_floats(x)) is None else row.shape for x in user.x]
        if None in shapes:
            return user.error("x is not a list of numbers", shapes.index(None))
        usual = self._shape or Counter(shapes).most_common(1)[0][0]
        sample = next(at for at, shape in enumerate(shapes) if shape != usual)
        found, wanted = ("x".join(map(str, shape or (1,))) for shape in (shapes[sample], usual))
        return user.error(f"x has {found} values, where the set's rows have {wanted}", sample)


class Characters(Reader):
    vocabulary = tuple(ALPHABET)

    def __init__(self) -> None:
        super().__init__(len(ALPHABET))
        self._length = 0

    def read(self, user: User) -> Pair:
        for sample, (x, y) in enumerate(zip(user.x, user.y, strict=True)):
            if not isinstance(x, str) or not x:
                raise user.error("x is not a string of characters", sample)
            self._length = self._length or len(x)
            if len(x) != self._length:
                raise user.error(f"x has {len(x)} characters, after rows of {self._length}", sample)
            if not isinstance(y, str) or len(y) != 1:
                raise user.error(f"the label {y!r:.40} is not one character", sample)
        if len(user.x) > 1 and user.x[0][1:] + user.y[0] == user.x[1]:
            self.overlap = self._length
        return encoded("".join(user.x)).view(len(user.x), -1), encoded("".join(user.y))

    def expand(self, x: Tensor, y: Tensor) -> Pair:
        return x.long(), y.long()


class Images(Reader):
    """Stores each image's index in the folder, and decodes the image when it is loaded."""

    def __init__(self, classes: int, folder: Path) -> None:
        super().__init__(classes)
        require_extra("train", "PIL")
        if not folder.is_dir():
            raise DataError(
                f"the samples name images, and there is no folder {folder}. Put them there, or "
                "name theirs with images= (--images on the command)."
            )
        self._tree = FileTree(folder)
        self._names = self._tree.names()
        self._places = {name: place for place, name in enumerate(self._names)}

    def read(self, user: User) -> Pair:
        for sample, name in enumerate(user.x):
            if not isinstance(name, str) or name not in self._places:
                raise user.error(f"there is no image {name!r:.80} in {self._tree.root}", sample)
        return torch.tensor([self._places[name] for name in user.x]), self.labels(user)

    def expand(self, x: Tensor, y: Tensor) -> Pair:
        names = [self._names[place] for place in x.tolist()]
        images = ImageFiles(self._tree, names, Transform(size=84, channels=3))
        return images.take(torch.arange(len(names))), y


def _as_floats(values: Any) -> Any:
    """None if they are ragged, or not numbers."""
    try:
        with np.errstate(over="ignore"):
            return np.array(values, np.float32)
    except (TypeError, ValueError, OverflowError):
        return None
