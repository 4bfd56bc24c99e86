"""A run's results as LEAF's two CSV files, and as a plot."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hushtorch.errors import UsageError
from hushtorch.federated.history import PERCENTILES, ClientId, ClientScore, Result, Scores
from hushtorch.outputs import new_figure, require_plottable, save_figure, write_table, writing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = ("client_id", "round_number", "hierarchy", "num_samples", "set")
_LINES = {"test": "-", "val": "-.", "held_out": "--", "train": ":"}  # The most important first.
_MOST_MARKERS = 30


def write_metrics(
    result: Result,
    clients: Mapping[Any, Any],
    folder: str | PathLike[str] = "metrics",
    name: str = "metrics",
) -> tuple[Path, Path]:
    """Writes a run's scores and costs as LEAF's two CSV files.

    Args:
        result: The run. Where privacy hides each client's scores, a set has one pooled row.
        clients: The run's clients, for their `hierarchies`.
        folder: Where the files go. It is made if it is missing.
        name: The start of the files' names.

    Returns:
        The paths of `<name>_stat.csv` and `<name>_sys.csv`. The first has a further column for
        each of a run's `metrics`. With those, `evaluate` or a clock, `<name>_pooled.csv` is written
        too: it has the numbers that cannot be worked out from the clients' rows.

    Raises:
        UsageError: If a file cannot be written.
    """
    stat, system = metrics_paths(folder, name)
    with writing(stat):
        stat.parent.mkdir(parents=True, exist_ok=True)
    groups = getattr(clients, "hierarchies", {})
    usual = [*_COLUMNS, "accuracy", "loss"]
    named = [*{name: 0 for _, _, scores in _each_score(result) for name in scores.metrics}]
    write_table(
        stat,
        [*usual, *(f"metric {n}" if n in usual else n for n in named)],
        _score_rows(result, groups, named),
    )
    if pooled := [*_pooled_rows(result)]:
        write_table(pooled_path(folder, name), ["round_number", "set", "metric", "value"], pooled)
    costs = ["bytes_written", "bytes_read", "local_computations"]
    write_table(system, [*_COLUMNS, *costs], _cost_rows(result, groups))
    return stat, system


def metrics_paths(folder: str | PathLike[str], name: str) -> tuple[Path, Path]:
    folder = Path(folder).expanduser()
    return folder / f"{name}_stat.csv", folder / f"{name}_sys.csv"


def pooled_path(folder: str | PathLike[str], name: str) -> Path:
    return Path(folder).expanduser() / f"{name}_pooled.csv"


def _each_score(result: Result) -> Iterator[tuple[int, str, Scores | ClientScore]]:
    """With its round and set: each client's scores, or the pooled ones where those are hidden."""
    for record in [result.initial, *result.history]:
        for name, pooled in record.scores.items():
            scores: Sequence[ClientScore | Scores] = pooled.clients or ()
            yield from ((record.round, name, each) for each in scores or [pooled])


def _score_rows(
    result: Result, groups: Mapping[ClientId, str], named: Sequence[str]
) -> Iterator[list[object]]:
    for round, name, score in _each_score(result):
        client = getattr(score, "client", "")
        accuracy = "" if score.accuracy is None else score.accuracy
        start = [client, round, groups.get(client, ""), score.samples, name, accuracy, score.loss]
        yield [*start, *(score.metrics.get(each, "") for each in named)]


def _pooled_rows(result: Result) -> Iterator[list[object]]:
    for record in [result.initial, *result.history]:
        clock = {} if record.clock is None else {"clock": record.clock}
        sets = [
            ("", clock),
            ("", record.metrics),
            *((k, v.metrics) for k, v in record.scores.items()),
        ]
        for name, values in sets:
            yield from ([record.round, name, *each] for each in values.items())


def _cost_rows(result: Result, groups: Mapping[ClientId, str]) -> Iterator[list[object]]:
    for record in result.history:
        for cost in record.costs or ():
            start = [cost.client, record.round, groups.get(cost.client, ""), cost.samples, "train"]
            yield [*start, cost.bytes_written, cost.bytes_read, cost.flops]


def plot(
    results: Result | Mapping[str, Result],
    path: str | PathLike[str],
    by: Literal["round", "time"] = "round",
) -> None:
    """Draws the training loss, the accuracy (or else the loss) and each named metric.

    Args:
        results: One run, drawn with every set and a band from the 10th to the 90th percentile.
            Or several runs by name, drawn with one set each: the test set if there is one.
        path: The image file. Its suffix sets the format.
        by: "time" draws them over the seconds of a run's `Clock`, or with none over real ones.

    Raises:
        UsageError: If there are no results, or the file cannot be written in that format.
    """
    runs = {"": results} if isinstance(results, Result) else results
    if not runs:
        raise UsageError("there are no results to plot")
    if by not in ("round", "time"):
        raise UsageError(f'by must be "round" or "time", not {by!r}')
    if by == "time" and len({each.initial.clock is None for each in runs.values()}) > 1:
        raise UsageError("some runs have simulated times and some real ones: give all one clock=")
    require_plottable(path := Path(path).expanduser(), "train")
    curves = [_Curves(result, _places(result, by)) for result in runs.values()]
    scored = [scores for result in runs.values() for scores in result.scores.values()]
    usual = ["loss" if any(each.accuracy is None for each in scored) else "accuracy"] * bool(scored)
    named = [*{name: 0 for each in scored for name in each.metrics}]
    evaluated = [*{name: 0 for each in curves for _, r in each.records for name in r.metrics}]
    titles = ["training loss", *("accuracy (%)" if u == "accuracy" else u for u in usual)]
    figure, panels = _panels([*titles, *named, *evaluated], "seconds" if by == "time" else "round")
    for number, (name, curve) in enumerate(zip(runs, curves, strict=True)):
        # Each run has its own kind of line, or equal curves would look like one.
        style = {"color": f"C{number}", "linestyle": [*_LINES.values()][number % len(_LINES)]}
        axes = iter(panels)
        _draw(next(axes), [(at, r.loss) for at, r in curve.records], name, **style)
        for metric, is_named in [*((m, False) for m in usual), *((m, True) for m in named)]:
            curve.draw_scores(next(axes), name, metric, is_named, len(runs) == 1, style)
        for metric in evaluated:
            _draw(
                next(axes), [(at, r.metrics.get(metric)) for at, r in curve.records], name, **style
            )
    if (labelled := panels[len(usual)]).get_legend_handles_labels()[0]:
        labelled.legend()
    save_figure(figure, path)


def _places(result: Result, by: str) -> list[float]:
    """Where each record, from round 0, is on the x axis."""
    records = [result.initial, *result.history]
    if by == "round":
        return [record.round for record in records]
    if result.initial.clock is not None:
        return [record.clock or 0 for record in records]
    if result.initial.seconds is None:
        raise UsageError("under differential privacy a run keeps no times: plot it by round")
    return [*itertools.accumulate(record.seconds or 0 for record in records)]


def _panels(titles: Sequence[str], x_title: str) -> tuple["Figure", list["Axes"]]:
    figure, columns = new_figure(), min(len(titles), 3 if len(titles) > 4 else 2)
    rows = -(-len(titles) // columns)
    figure.set_figheight(figure.get_figheight() * rows)
    panels = [figure.add_subplot(rows, columns, at + 1) for at in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set(xlabel=x_title, ylabel=_as_text(title))
        axes.locator_params(axis="x", integer=x_title == "round")
    return figure, panels


class _Curves:
    def __init__(self, result: Result, places: Sequence[float]) -> None:
        self.records = [*zip(places, [result.initial, *result.history], strict=True)]
        self._sets = [each for each in _LINES if each in result.scores]

    def draw_scores(
        self,
        axes: "Axes",
        run: str,
        metric: str,
        is_named: bool,
        is_alone: bool,
        style: dict[str, str],
    ) -> None:
        scale = 100 if metric == "accuracy" and not is_named else 1
        for name in self._sets if is_alone else self._sets[:1]:
            scores = [(at, each.scores[name]) for at, each in self.records if name in each.scores]
            values = [s.metrics.get(metric) if is_named else getattr(s, metric) for _, s in scores]
            places = [at for at, _ in scores]
            points = zip(places, (each and scale * each for each in values), strict=True)
            own = style | {"linestyle": _LINES[name]} if is_alone else style
            _draw(axes, points, f"{run}, {name}" if run else name, **own)
            if is_alone and name == self._sets[0] and not is_named:
                spreads = [getattr(each, f"{metric}_percentiles") for _, each in scores]
                if all(spreads):
                    low, high = ([scale * s[PERCENTILES[end]] for s in spreads] for end in (0, -1))
                    axes.fill_between(
                        places, low, high, color=own["color"], alpha=0.12, linewidth=0
                    )


def _draw(
    axes: "Axes", points: Iterable[tuple[float, float | None]], label: str, **style: Any
) -> None:
    known = [(at, value) for at, value in points if value is not None]
    marker = "." if len(known) <= _MOST_MARKERS else None
    xs, ys = [at for at, _ in known], [value for _, value in known]
    axes.plot(xs, ys, marker=marker, label=_as_text(label), **style)


def _as_text(label: object) -> str:
    return str(label).replace("$", r"\$")  # Or matplotlib would read it as mathematics.
