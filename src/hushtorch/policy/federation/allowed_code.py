"""The code that an owner runs. A coordinator's names choose among built-ins and the config."""

import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from hushtorch.errors import PrivacyError, UsageError
from hushtorch.federated.algorithms import Algorithm
from hushtorch.federated.compression import COMPRESSORS, Compressor
from hushtorch.federated.remote.run_setup import BUILT_IN_ALGORITHMS
from hushtorch.federated.remote.wire import Code
from hushtorch.policy.datasets import GuardedDataset
from hushtorch.tensors.remote.plans import Plan
from hushtorch.zoo.registry import MODELS, ModelSpec

BUILT_IN_MODELS = {name: spec for name, spec in MODELS.items() if not spec.reads_text}


def config_entry(data: GuardedDataset, table: str, name: str | None) -> str:
    """What the config's table has under that name, or with no name its only entry."""
    entries: Mapping[str, str] = getattr(data.rules, table)
    if name is None and len(entries) == 1:
        return next(iter(entries.values()))
    if name is None and entries:
        raise UsageError(f"{data.name!r} has the {table} {[*entries]}: name one of them")
    if name is None or name not in entries:
        raise PrivacyError(
            f"the config of {data.name!r} lists {[*entries] or 'nothing'} under `{table}`"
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


def function(data: GuardedDataset, code: Code | None, built_in: Mapping[str, Any]) -> Any:
    if code is None:
        return None
    found = _find(data, code, built_in)
    return functools.partial(found, **code.settings) if code.settings else found


def algorithm(data: GuardedDataset, components: Sequence[Code]) -> Algorithm:
    made = []
    for code in components:
        kind = _find(data, code, BUILT_IN_ALGORITHMS)
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise UsageError(f"the config's {code.name!r} is not a subclass of fl.Algorithm")
        made.append(kind(**code.settings))
    return functools.reduce(operator.add, made)


def compressor(code: Code) -> Compressor:
    if not code.is_built_in or code.name not in COMPRESSORS:
        raise PrivacyError(f"an owner compresses only with {[*COMPRESSORS]}, not {code.name!r}")
    return COMPRESSORS[code.name](**code.settings)


def report(algorithm: Algorithm, component: int | None, method: str) -> Callable[..., object]:
    """The method that computes a report, if the algorithm declares it in `reports`."""
    declarers: dict[int | None, Algorithm] = dict(enumerate(algorithm._components))
    declarer = algorithm if component is None else declarers.get(component)
    if declarer is None or method not in declarer.reports:
        raise PrivacyError(f"{algorithm!r} declares no report {method!r}, so an owner runs none")
    found: Callable[..., object] = getattr(declarer, method)
    return found


def model_spec(entry: str) -> ModelSpec:
    if ":" in entry:
        return ModelSpec(entry, load(entry), arguments=("classes", "features"))
    if entry not in BUILT_IN_MODELS:
        raise UsageError(
            f'the config\'s model {entry!r} is not "module:name", nor in {[*BUILT_IN_MODELS]}'
        )
    return BUILT_IN_MODELS[entry]


def takes_labels(plan: Callable[..., object]) -> bool:
    target, extra = plan.forward if isinstance(plan, nn.Module) else plan, 0
    if isinstance(plan, Plan) and hasattr(plan, "_function"):
        target, extra = vars(plan)["_function"], plan._state_names is not None
    parameters = inspect.signature(target).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(required) - extra > 1


def _find(data: GuardedDataset, code: Code, built_in: Mapping[str, Any]) -> Any:
    if not code.is_built_in:
        return load(config_entry(data, "algorithms", code.name))
    if code.name not in built_in:
        raise PrivacyError(
            f"{code.name!r} is not built in, and an owner imports nothing on request"
        )
    return built_in[code.name]
