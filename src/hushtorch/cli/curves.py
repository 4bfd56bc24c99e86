"""Training curves, and their plot."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hushtorch.errors import UsageError
from hushtorch.extras import require_extra


@dataclass
class Curves:
    """One entry for each epoch."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)


def require_plottable(path: Path) -> None:
    """Finds the trouble before the training, not after it."""
    require_extra("demo", "matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"cannot plot to {str(path)!r}: end its name in .png, .svg or .pdf")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(
            f"cannot write {str(path)!r}: name a file in a folder that you can write to"
        )


def plot(runs: Mapping[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    for (name, curves), style in zip(runs.items(), ["o-", "x--"], strict=False):
        epochs = range(1, len(curves.loss) + 1)
        losses.plot(epochs, curves.loss, style, label=name)
        accuracies.plot(epochs, [100 * each for each in curves.accuracy], style, label=name)
    losses.set(xlabel="epoch", ylabel="training loss", yscale="log")
    accuracies.set(xlabel="epoch", ylabel="test accuracy (%)")
    accuracies.legend()
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"cannot write {str(path)!r}: {error.strerror}") from error
