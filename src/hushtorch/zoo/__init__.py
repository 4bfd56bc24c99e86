"""Reference models, as ordinary modules, and their weights files."""

from hushtorch.zoo.leaf import (
    celeba_cnn,
    femnist_cnn,
    logistic_regression,
    reddit_accuracy,
    reddit_loss,
    reddit_lstm,
    sent140_bag_of_words,
    sent140_lstm,
    shakespeare_lstm,
)
from hushtorch.zoo.models import alexnet, digits_cnn, lenet, mlp, network1, network2, vgg16
from hushtorch.zoo.resnet import resnet18
from hushtorch.zoo.weights import Weights, load_weights, read_weights, save_weights

__all__ = [
    "Weights",
    "alexnet",
    "celeba_cnn",
    "digits_cnn",
    "femnist_cnn",
    "lenet",
    "load_weights",
    "logistic_regression",
    "mlp",
    "network1",
    "network2",
    "read_weights",
    "reddit_accuracy",
    "reddit_loss",
    "reddit_lstm",
    "resnet18",
    "save_weights",
    "sent140_bag_of_words",
    "sent140_lstm",
    "shakespeare_lstm",
    "vgg16",
]
