"""Makes the optimizer for `fit`'s copy of the model, and sets its rate."""

import functools
import inspect
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from hushtorch.errors import UsageError
from hushtorch.ranges import require_between

_DEFAULT_LR = 0.01
_FACTORY = "Pass a class such as torch.optim.Adam, or lambda parameters, lr: Adam(parameters, lr)."


def new_optimizer(factory: Any, model: nn.Module, lr: Any, epoch: int) -> Optimizer:
    if factory is None:
        factory = functools.partial(torch.optim.SGD, lr=_DEFAULT_LR)
    if not callable(factory):
        raise UsageError(f"fit trains a copy of the model, so it makes the optimizer. {_FACTORY}")
    takes, rate = inspect.signature(factory).parameters, lr(epoch) if callable(lr) else lr
    if rate is None and "lr" in takes and takes["lr"].default is inspect.Parameter.empty:
        rate = _DEFAULT_LR
    if rate is not None:
        require_between("lr", rate, 0)
        if "lr" not in takes and not any(p.kind is p.VAR_KEYWORD for p in takes.values()):
            raise UsageError("the optimizer's factory takes no lr: give it one, or leave lr out")
    parameters = [*model.parameters()]
    made = factory(parameters, **({} if rate is None else {"lr": float(rate)}))
    groups = made.param_groups if isinstance(made, Optimizer) else []
    if not groups or {id(p) for group in groups for p in group["params"]} - {*map(id, parameters)}:
        raise UsageError(f"optimizer must step the parameters that it is given. {_FACTORY}")
    made.zero_grad()
    return cast(Optimizer, made)


def needs_closure(optimizer: Optimizer) -> bool:
    """As LBFGS does, which evaluates many times."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return bool(closure and closure.default is closure.empty)


def set_rates(optimizer: Optimizer, factory: Any, model: nn.Module, lr: Any, epoch: int) -> None:
    if callable(lr):  # A new optimizer shows each group's rate, which may differ from lr.
        fresh = new_optimizer(factory, model, lr, epoch).param_groups
        for group, rates in zip(optimizer.param_groups, fresh, strict=True):
            group["lr"] = rates["lr"]
