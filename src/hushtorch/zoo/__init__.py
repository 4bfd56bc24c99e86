"""Reference models, as ordinary modules, and their weights files."""

from hushtorch.zoo.models import alexnet, digits_cnn, lenet, network1, network2, vgg16
from hushtorch.zoo.resnet import resnet18
from hushtorch.zoo.weights import Weights, load_weights, read_weights, save_weights

__all__ = [
    "Weights",
    "alexnet",
    "digits_cnn",
    "lenet",
    "load_weights",
    "network1",
    "network2",
    "read_weights",
    "resnet18",
    "save_weights",
    "vgg16",
]
