"""What `--model` names: a network of the zoo, or the user's own factory."""

import contextlib
import importlib
import importlib.util
import inspect
import math
import operator
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from hushtorch import zoo
from hushtorch.errors import DataError, HushError, UsageError

_DIGIT = (1, 28, 28)
_SMALL_PHOTOS = ((3, 32, 32), (3, 64, 64))


@dataclass(frozen=True)
class Recipe:
    name: str
    factory: Callable[..., object]
    loss: str = "cross-entropy"
    shapes: tuple[tuple[int, ...], ...] = ()
    """The inputs that it takes. With none, it is given the data as it is."""
    takes_features: bool = False
    """Whether its factory is told how many values an input has."""

    def shape_for(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """The shape to give items, where that leaves no doubt about the order of their values."""
        sizes = [size for size in given if size != 1]
        for shape in self.shapes:
            if sizes in ([size for size in shape if size != 1], [math.prod(shape)]):
                return shape
        if self.shapes:
            raise DataError(
                f"{self.name} takes inputs of {' or '.join(map(shape_text, self.shapes))}, but the "
                f"data's are {shape_text(given)}. Choose another --model or, for images, "
                "an --image-size."
            )
        return given

    def build(self, classes: int | None, shape: tuple[int, ...]) -> nn.Module:
        """Tells the factory the number of classes, if that is known and it has a `classes`."""
        arguments = {"size": shape[-1]} if len(self.shapes) > 1 else {}
        if self.takes_features:
            arguments["features"] = math.prod(shape)
        with blaming(f"{self.name} failed"):
            if classes is not None and "classes" in inspect.signature(self.factory).parameters:
                arguments["classes"] = classes
            model = self.factory(**arguments)
        if not isinstance(model, nn.Module):
            raise UsageError(f"{self.name} returned a {type(model).__name__}, not an nn.Module")
        return model.float()


ZOO = {
    recipe.name: recipe
    for recipe in [
        Recipe("network1", zoo.network1, "mse", (_DIGIT,)),
        Recipe("network2", zoo.network2, "cross-entropy", (_DIGIT,)),
        Recipe("lenet", zoo.lenet, "mse", (_DIGIT,)),
        Recipe("alexnet", zoo.alexnet, "cross-entropy", _SMALL_PHOTOS),
        Recipe("vgg16", zoo.vgg16, "cross-entropy", _SMALL_PHOTOS),
        Recipe("resnet18", zoo.resnet18, "mse"),
        Recipe("mlp", zoo.mlp, takes_features=True),
    ]
}


def find_recipe(name: str) -> Recipe:
    if name.lower() in ZOO:
        return ZOO[name.lower()]
    place, _, attribute = name.rpartition(":")
    if not (place and attribute):
        raise UsageError(
            f"unknown model {name!r}: choose from {', '.join(ZOO)}, or name your own as "
            "module:factory or file.py:factory"
        )
    factory = find_own(name)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise UsageError(
            f"{name} is a {type(factory).__name__}: name a function or class that makes the model"
        )
    return Recipe(name, factory)


def find_own(name: str) -> Any:
    """What module:attribute or file.py:attribute names."""
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"there is no file {place!r}")
    with blaming(f"cannot load {name}"):
        return operator.attrgetter(attribute)(_import(place))


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turns a failure in the user's code into one line, which says where it was."""
    try:
        yield
    except HushError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if _is_users(frame.filename)]
        place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"{subject}: {type(error).__name__}: {cause}{place}") from error


def _is_users(filename: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return not filename.startswith(("<", str(Path(__file__).parents[1]), *libraries))


def _import(place: str) -> ModuleType:
    path = Path(place).resolve()
    folder = path.parent if place.endswith(".py") else Path.cwd()
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if not place.endswith(".py"):
        return importlib.import_module(place)
    # Under a name of its own, as the file may be called token.py or code.py.
    spec = importlib.util.spec_from_file_location("_hushtorch_model", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
