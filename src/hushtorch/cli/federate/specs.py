"""Algorithms, optimizers and the like, as the command spells them: fedprox:mu=1+rfa, topk:0.01."""

import ast
import contextlib
import difflib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hushtorch import federated as fl
from hushtorch.cli.user_code import import_object, reporting
from hushtorch.errors import UsageError
from hushtorch.federated.compression import COMPRESSORS, Compressor
from hushtorch.federated.named_metrics import METRICS
from hushtorch.federated.remote.run_setup import OPTIMIZERS

_JOIN = re.compile(r"\+(?!\d)")  # Not the plus of 1e+3.
_COMMA = re.compile(r",(?![^(\[]*[)\]])")  # Not those of betas=(0.9,0.99).
_WORDS = {"true": True, "false": False, "none": None}


def algorithm(spec: str) -> Any:
    parts = []
    for text in _JOIN.split(spec):
        factory, settings = _parsed(text, fl.ALGORITHMS, "algorithm")
        with reporting(f"cannot make {text.strip()}"):
            parts.append(factory(**settings))
        if not isinstance(parts[-1], fl.Algorithm):
            raise UsageError(f"{text} made a {type(parts[-1]).__name__}, not an algorithm")
    return functools.reduce(operator.add, parts)


def optimizer(spec: str) -> Callable[..., Any]:
    known = {name.lower(): each for name, each in OPTIMIZERS.items()}
    factory, settings = _parsed(spec, known, "optimizer")
    if "lr" in settings:
        raise UsageError("set the optimizer's rate with --lr")
    return functools.partial(factory, **settings) if settings else factory


def compressor(spec: str) -> Compressor:
    name, _, text = (part.strip() for part in spec.partition(":"))
    known = {each.lower(): kind for each, kind in COMPRESSORS.items()}
    if not (kind := known.get(_plain(name))):
        raise UsageError(f"--compress takes topk:FRACTION or quantize:BITS, not {spec!r}")
    parameters = inspect.signature(kind).parameters
    if text and "=" not in text.partition(",")[0]:  # The first setting needs no name.
        text = f"{next(iter(parameters))}={text}"
    _check_settings(name, settings := settings_in(text), parameters)
    return kind(**settings)


def metrics(names: Sequence[str]) -> dict[str, Any]:
    found = {}
    for spec in names:
        name = spec.rpartition(":")[2] if ":" in spec else spec.lower().replace("-", "_")
        if ":" not in spec and name not in METRICS:
            raise UsageError(
                f"unknown metric {spec!r}. Choose from {', '.join(METRICS)}, or name your own as "
                "module:function. The folder of the CSV files is --metrics-dir."
            )
        if name in found:
            raise UsageError(f"--metrics has two called {name!r}: rename or drop one")
        found[name] = function(spec) if ":" in spec else METRICS[name]
    return found


def function(spec: str) -> Any:
    if ":" not in spec:
        raise UsageError(f"name a function as module:function or file.py:function, not {spec!r}")
    found = import_object(spec)
    with reporting(f"cannot make {spec}"):
        return found() if isinstance(found, type) else found


def settings_in(text: str) -> dict[str, Any]:
    settings = {}
    for item in filter(str.strip, _COMMA.split(text)):
        name, _, value = (part.strip() for part in item.partition("="))
        if not name or not value:
            raise UsageError(f"write each setting as name=value, with commas between, not {item!r}")
        settings[name.replace("-", "_")] = _value(value)
    return settings


def _value(text: str) -> Any:
    for parse in (ast.literal_eval, float):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return _WORDS.get(text.lower(), text)


def _parsed(spec: str, known: Mapping[str, Any], kind: str) -> tuple[Any, dict[str, Any]]:
    head, _, tail = spec.strip().rpartition(":")
    plain = {_plain(each): each for each in known}
    # A user's module may be called fedprox too, but its class has a capital.
    has_settings = head and ("=" in tail or (_plain(head) in plain and not tail[:1].isupper()))
    name, settings = (head, settings_in(tail)) if has_settings else (spec.strip(), {})
    if _plain(name) in plain:
        factory = known[plain[_plain(name)]]
    elif ":" in name:
        factory = import_object(name)
    else:
        close = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(known)}."
        raise UsageError(
            f"unknown {kind} {name!r}. {hint} Settings go as in NAME:a=1,b=2, and your own as "
            "module:Class."
        )
    with reporting(f"cannot make {name}"):
        _check_settings(name, settings, inspect.signature(factory).parameters)
    return factory, settings


def _plain(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _check_settings(
    name: str, settings: dict[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> None:
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return
    for setting, value in settings.items():
        if setting not in parameters:
            known = ", ".join(each for each in parameters if each not in ("params", "lr"))
            raise UsageError(f"{name} has no setting {setting!r}. It has {known or 'none'}.")
        is_numeric = isinstance(parameters[setting].default, int | float)
        if is_numeric and not isinstance(value, int | float | None):
            raise UsageError(f"{name}'s {setting} must be a number, or true or false: {value!r}")
