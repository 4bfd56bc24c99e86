"""Trains an MLP on CIFAR-10 under encryption, in the way that PySyft's users wrote it.

DATA is a folder with train/ and test/, each with a folder of images for every class.
CIFAR-10 is by Alex Krizhevsky (2009).
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import nn, optim

import hushtorch as sy


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(3072, 1024)
        self.fc2 = nn.Linear(1024, 10)

    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x.view(-1, 3072))))


def private_batches(split, count, batch_size):
    folders = sorted(path for path in (args.data / split).glob("*") if path.is_dir())
    files = [
        (file, label) for label, each in enumerate(folders) for file in sorted(each.glob("*.*g"))
    ]
    if not files:
        parser.error(f"there are no images in {args.data / split}/CLASS/")
    chosen = [files[i] for i in torch.randperm(len(files))[:count]]
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file, _ in chosen])
    images = (torch.from_numpy(pixels) / 255 - 0.5) / 0.5
    one_hot = F.one_hot(torch.tensor([label for _, label in chosen]), 10).float()
    return [
        [each.fix_precision().share(*workers, crypto_provider=crypto_provider) for each in batch]
        for batch in zip(images.split(batch_size), one_hot.split(batch_size), strict=True)
    ]


def train(loader):
    model.train()
    total = 0
    for data, target in loader:
        data, target = data.to(device), target.to(device)
        optimizer.zero_grad()
        out = model(data)
        batch_size = out.shape[0]
        loss = ((out - target) ** 2).sum().refresh() / batch_size
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total.get().float_precision().item() / len(loader)


def validate(loader):
    model.eval()
    correct = 0
    with torch.no_grad():
        for data, target in loader:
            pred = model(data.to(device)).argmax(dim=1)
            correct += pred.eq(target.argmax(dim=1).view_as(pred)).sum()
    return correct.get().float_precision().item() / sum(len(target) for _, target in loader)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, metavar="DATA")
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--holders", type=int, default=2)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, help="by default 0.01 at batch 64, and in proportion")
parser.add_argument("--train-items", type=int, default=1280)
parser.add_argument("--test-items", type=int, default=640)
parser.add_argument("--plot", type=Path, default="cifar10.png")
args = parser.parse_args()

hook = sy.TorchHook(torch)
torch.manual_seed(1)
device = torch.device("cpu")
with sy.local_cluster(*range(args.holders), "crypto_provider") as (*workers, crypto_provider):
    train_loader = private_batches("train", args.train_items, args.batch_size)
    test_loader = private_batches("test", args.test_items, 64)
    model = Net().to(device).fix_precision().share(*workers, crypto_provider=crypto_provider)
    optimizer = optim.SGD(model.parameters(), lr=args.lr or args.batch_size / 6400).fix_precision()
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2], gamma=0.3)
    curves = {"Training loss": [], "Validation accuracy": []}
    for epoch in range(1, args.epochs + 1):
        started = time.perf_counter()
        curves["Training loss"].append(loss := train(train_loader))
        curves["Validation accuracy"].append(accuracy := validate(test_loader))
        scheduler.step()
        seconds = time.perf_counter() - started
        print(
            f"Epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.1%}, {seconds:.0f} s", flush=True
        )

figure = Figure(figsize=(9, 3.5), layout="constrained")
for axes, (title, curve) in zip(figure.subplots(1, 2), curves.items(), strict=True):
    axes.plot(range(1, args.epochs + 1), curve, marker="o")
    axes.set(title=title, xlabel="Epoch", xticks=range(1, args.epochs + 1))
figure.savefig(args.plot)
