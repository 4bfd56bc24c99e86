"""The code that an owner runs. A coordinator's names only choose among built-ins and the config."""

import functools
import importlib
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hushtorch import zoo
from hushtorch.deployment.hosting import HostedData
from hushtorch.errors import PrivacyError, UsageError
from hushtorch.federated.algorithms import Algorithm
from hushtorch.federated.remote.naming import BUILT_IN_ALGORITHMS
from hushtorch.federated.remote.wire import Code
from hushtorch.tensors.remote.plans import Plan

_DIGIT = (1, 28, 28)
_ZOO: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...] | None]] = {
    "log_reg": (zoo.logistic_regression, (-1,)),
    "mlp": (zoo.mlp, None),
    "network1": (zoo.network1, _DIGIT),
    "network2": (zoo.network2, _DIGIT),
    "lenet": (zoo.lenet, _DIGIT),
    "alexnet": (zoo.alexnet, None),
    "vgg16": (zoo.vgg16, None),
    "resnet18": (zoo.resnet18, None),
    "femnist_cnn": (zoo.femnist_cnn, None),
    "celeba_cnn": (zoo.celeba_cnn, None),
}
"""With the shape that each sample is given, if not its own."""


def listed(hosted: HostedData, table: str, name: str | None) -> str:
    """What the config has under that name. With no name, its only entry."""
    entries: Mapping[str, str] = getattr(hosted.config, table)
    if name is None and len(entries) == 1:
        return next(iter(entries.values()))
    if name is None and entries:
        raise UsageError(f"{hosted.name!r} has the {table} {[*entries]}: name one of them")
    if name is None or name not in entries:
        raise PrivacyError(
            f"the config of {hosted.name!r} lists {[*entries] or 'nothing'} under `{table}`"
            f"{f', and not {name!r}' if name else ''}. An owner runs only the code that it names."
        )
    return entries[name]


def load(entry: str) -> Any:
    module, _, attribute = entry.partition(":")
    if not attribute:
        raise UsageError(f'the config has {entry!r} where it needs "module:name"')
    return operator.attrgetter(attribute)(importlib.import_module(module))


def source_of(entry: str) -> str | None:
    """The text of the entry's module, if it has any."""
    module = importlib.import_module(entry.partition(":")[0])
    loader: Any = module.__loader__
    source: str | None = loader.get_source(module.__name__)
    return source


def function(hosted: HostedData, code: Code | None, built_in: Mapping[str, Any]) -> Any:
    if code is None:
        return None
    found = _find(hosted, code, built_in)
    return functools.partial(found, **code.settings) if code.settings else found


def algorithm(hosted: HostedData, terms: Sequence[Code]) -> Algorithm:
    made = []
    for code in terms:
        kind = _find(hosted, code, BUILT_IN_ALGORITHMS)
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise UsageError(f"the config's {code.name!r} is not a subclass of fl.Algorithm")
        made.append(kind(**code.settings))
    return functools.reduce(operator.add, made)


def report(algorithm: Algorithm, term: int | None, method: str) -> Callable[..., object]:
    terms = algorithm._terms
    holder = algorithm if term is None else terms[term] if term < len(terms) else None
    if holder is None or method not in holder.reports:
        raise PrivacyError(f"{algorithm!r} declares no report {method!r}, so an owner runs none")
    found: Callable[..., object] = getattr(holder, method)
    return found


def model(entry: str, x: Tensor, classes: int) -> nn.Module:
    """The factory gets whichever of `classes` and `features` it takes."""
    if ":" not in entry and entry not in _ZOO:
        raise UsageError(f'the config\'s model {entry!r} is not "module:name", nor in {[*_ZOO]}')
    factory = _ZOO[entry][0] if entry in _ZOO else load(entry)
    known = {"classes": classes, "features": math.prod(x.shape[1:])}
    known |= {"size": x.shape[-1]} if entry in _ZOO else {}
    takes = inspect.signature(factory).parameters
    made = factory(**{name: value for name, value in known.items() if name in takes and value})
    if not isinstance(made, nn.Module):
        raise UsageError(f"{entry} returned a {type(made).__name__}, not an nn.Module")
    return made


def inputs_for(entry: str, x: Tensor) -> Tensor:
    shape = _ZOO[entry][1] if entry in _ZOO else None
    return x.reshape(len(x), *shape) if shape and len(x) else x


def apply(plan: Callable[..., object], x: Tensor, y: Tensor) -> object:
    """On copies, which it may change."""
    return plan(x.clone(), y.clone()) if takes_labels(plan) else plan(x.clone())


def takes_labels(plan: Callable[..., object]) -> bool:
    target, extra = plan.forward if isinstance(plan, nn.Module) else plan, 0
    if isinstance(plan, Plan) and hasattr(plan, "_function"):
        target, extra = vars(plan)["_function"], plan._state_names is not None
    parameters = inspect.signature(target).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(required) - extra > 1


def _find(hosted: HostedData, code: Code, built_in: Mapping[str, Any]) -> Any:
    if not code.is_built_in:
        return load(listed(hosted, "algorithms", code.name))
    if code.name not in built_in:
        raise PrivacyError(
            f"{code.name!r} is not built in, and an owner imports nothing on request"
        )
    return built_in[code.name]
