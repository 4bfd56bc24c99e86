"""scikit-learn's 8x8 handwritten digits, which come with that package."""

import torch
from torch import Tensor

from hushtorch.tensors.remote.identity import tag

OWNERS = ("alice", "bob")


def owners_half(owner: str) -> list[Tensor]:
    """What one of the demo's two owners hosts. It runs in the owner's process."""
    from sklearn.datasets import load_digits

    pixels, classes = load_digits(return_X_y=True)
    images = (torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) - 4) / 8
    labels = torch.tensor(classes, dtype=torch.int64)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return [
        tag(tensor[rows.tensor_split(len(OWNERS))[OWNERS.index(owner)]], f"#{name}", f"#{split}")
        for split, rows in zip(
            ["train", "test"], order.tensor_split([len(order) * 4 // 5]), strict=True
        )
        for name, tensor in [("images", images), ("labels", labels)]
    ]
