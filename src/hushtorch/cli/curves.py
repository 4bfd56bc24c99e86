"""Training curves, and plots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hushtorch.outputs import new_figure, save_figure


@dataclass
class Curves:
    """One entry for each epoch."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)


def plot(runs: Mapping[str, Curves], path: Path) -> None:
    figure = new_figure()
    losses, accuracies = figure.subplots(1, 2)
    for (name, curves), style in zip(runs.items(), ["o-", "x--"], strict=False):
        percentages = [100 * each for each in curves.accuracy]
        for axes, values in [(losses, curves.loss), (accuracies, percentages)]:
            axes.plot(range(1, len(values) + 1), values, style, label=name)
    losses.set(xlabel="epoch", ylabel="training loss", yscale="log")
    accuracies.set(xlabel="epoch", ylabel="test accuracy (%)")
    accuracies.legend()
    save_figure(figure, path)


def plot_inference(
    seconds: Mapping[str, Sequence[float]], accuracy: Mapping[int, float], path: Path
) -> None:
    """The time per item in each batch, and the accuracy after so many items."""
    figure = new_figure()
    times = figure.add_subplot(1, 2 if accuracy else 1, 1)
    for name, values in seconds.items():
        times.plot(range(1, len(values) + 1), [1e3 * each for each in values], ".-", label=name)
    times.set(xlabel="batch", ylabel="milliseconds an item", ylim=(0, None))
    times.legend()
    if accuracy:
        accuracies = figure.add_subplot(1, 2, 2)
        accuracies.plot([*accuracy], [100 * each for each in accuracy.values()], "o-")
        accuracies.set(xlabel="items", ylabel="accuracy so far (%)")
    save_figure(figure, path)
