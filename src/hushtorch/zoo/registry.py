"""The list of the zoo's models, by the names that flags and workers' configs use."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from hushtorch.errors import UsageError
from hushtorch.zoo import leaf, models, resnet

_DIGIT = ((1, 28, 28),)
_SMALL_PHOTOS = ((3, 32, 32), (3, 64, 64))


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model for a data set, and what shape its inputs have."""

    name: str
    factory: Callable[..., object]
    shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of one input that it was made for. Empty if it takes any."""
    loss: str = "cross-entropy"
    """The default loss of `hushtorch train`."""
    leaf_name: str | None = None
    """For one of LEAF's reference models, its name there, as "set.model"."""
    flattens: bool = False
    """Whether each input must be flattened for it."""
    arguments: tuple[str, ...] = ("classes", "features", "size")
    """What `build` tells the factory, if the factory has a parameter of that name.

    It also gives `features` to any factory that has no default for it.
    """

    @property
    def reads_text(self) -> bool:
        return (self.leaf_name or "").startswith(("shakespeare.", "sent140.", "reddit."))

    def shape_for(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """What to reshape an input to: one of `shapes` that keeps its values in order, if any."""
        sizes = [size for size in given if size != 1]
        for shape in self.shapes:
            if sizes in ([size for size in shape if size != 1], [math.prod(shape)]):
                return shape
        return (math.prod(given),) if self.flattens else given

    def build(self, classes: int | None, shape: tuple[int, ...]) -> nn.Module:
        """A new model for inputs of `shape`. With no `classes`, the factory's default stands."""
        known = {"classes": classes, "features": math.prod(shape), "size": shape and shape[-1]}
        takes = inspect.signature(self.factory).parameters
        wanted = [name for name in self.arguments if name in takes]
        if shape and "features" in takes and takes["features"].default is inspect.Parameter.empty:
            wanted.append("features")
        model = self.factory(**{name: known[name] for name in wanted if known[name]})
        if not isinstance(model, nn.Module):
            raise UsageError(f"{self.name} returned a {type(model).__name__}, not an nn.Module")
        return model


MODELS = {
    spec.name: spec
    for spec in [
        ModelSpec("network1", models.network1, _DIGIT, "mse"),
        ModelSpec("network2", models.network2, _DIGIT),
        ModelSpec("lenet", models.lenet, _DIGIT, "mse"),
        ModelSpec("alexnet", models.alexnet, _SMALL_PHOTOS),
        ModelSpec("vgg16", models.vgg16, _SMALL_PHOTOS),
        ModelSpec("resnet18", resnet.resnet18, loss="mse"),
        ModelSpec("mlp", models.mlp),
        # Among those that suit a LEAF set, the first is its reference model.
        ModelSpec("femnist_cnn", leaf.femnist_cnn, _DIGIT, leaf_name="femnist.cnn"),
        ModelSpec("celeba_cnn", leaf.celeba_cnn, ((3, 84, 84),), leaf_name="celeba.cnn"),
        ModelSpec(
            "log_reg", leaf.logistic_regression, leaf_name="synthetic.log_reg", flattens=True
        ),
        ModelSpec("shakespeare_lstm", leaf.shakespeare_lstm, leaf_name="shakespeare.stacked_lstm"),
        ModelSpec("sent140_lstm", leaf.sent140_lstm, leaf_name="sent140.stacked_lstm"),
        ModelSpec("sent140_bag", leaf.sent140_bag_of_words, leaf_name="sent140.bag_log_reg"),
        ModelSpec("reddit_lstm", leaf.reddit_lstm, leaf_name="reddit.stacked_lstm"),
    ]
}
