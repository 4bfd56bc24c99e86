"""Small classifiers. Each pools before its ReLU: the result is the same, with fewer comparisons."""

from torch import nn


def network1() -> nn.Sequential:
    """For 28x28 images: two hidden layers of 128."""
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.ReLU()),
        nn.Linear(128, 10),
    )


def network2() -> nn.Sequential:
    """For 28x28 images: two convolutions and a hidden layer of 100."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 100), nn.ReLU()),
        nn.Linear(100, 10),
    )


def digits_cnn() -> nn.Sequential:
    """For 8x8 images: one convolution and a hidden layer of 64."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(144, 64), nn.ReLU()),
        nn.Linear(64, 10),
    )
