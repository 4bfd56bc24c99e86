"""`--save` and `--load` for a peft model, whose frozen base the factory makes anew each time."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hushtorch import zoo
from hushtorch.cli.user_code import reporting
from hushtorch.errors import DataError, UsageError
from hushtorch.wording import some_of
from hushtorch.zoo.weights import Weights, require_weights_suffix

_ADAPTER_FILE = "adapter_model.safetensors"


def is_peft(model: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def means_folder(path: Path) -> bool:
    return not path.suffix


def frozen_base(model: nn.Module) -> dict[str, Tensor]:
    """Empty unless it is a peft model."""
    state = model.state_dict(keep_vars=True) if is_peft(model) else {}
    return {k: v for k, v in state.items() if isinstance(v, nn.Parameter) and not v.requires_grad}


def load(model: nn.Module, path: Path) -> tuple[Weights | None, bool]:
    """Gives the file's contents, and whether they replaced any of a frozen base."""
    if path.is_dir() and is_peft(model):
        _load_folder(model, path)
        return None, False
    weights, base = zoo.read_weights(path), frozen_base(model)
    has_base = any(name.removeprefix("module.") in base for name in weights.tensors)
    (weights if has_base else replace(weights, tensors={**base, **weights.tensors})).load_into(
        model
    )
    return weights, has_base


def require_savable(options: Namespace, model: nn.Module) -> None:
    """A folder in peft's format must hold all that `--load` needs to make this model again."""
    if not (options.save and means_folder(options.save)):
        return
    if not is_peft(model):
        require_weights_suffix(options.save)
    kept = {each.data_ptr() for each in _adapter_state(model).values()}
    changing: list[tuple[str, Tensor]] = [p for p in model.named_parameters() if p[1].requires_grad]
    changing += [(name, each) for name, each in model.named_buffers() if "running_" in name]
    lost = [name for name, each in changing if each.data_ptr() not in kept]
    if lost or options.has_loaded_base:
        raise UsageError(
            f"peft's folder would lack {some_of(lost) if lost else 'the base that --load gave'}: "
            f"save a file, as in --save {options.save}.safetensors"
        )


def save_folder(model: Any, folder: Path) -> None:
    with reporting(f"cannot write {str(folder)!r}"):
        # Left to decide about the embeddings, peft would ask the Hub about the base.
        model.save_pretrained(str(folder), save_embedding_layers=False)


def _adapter_state(model: Any) -> dict[str, Tensor]:
    import peft

    state: dict[str, Tensor] = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return state


def _load_folder(model: Any, folder: Path) -> None:
    import peft

    given = dict(zoo.read_weights(folder / _ADAPTER_FILE).tensors)
    # peft itself would skip what does not fit, and leave those adapters untrained.
    own = _adapter_state(model)
    odd = [name for name in own if name not in given or given[name].shape != own[name].shape]
    if odd := odd + [name for name in given if name not in own]:
        raise DataError(
            f"the adapters in {str(folder)!r} differ from the model's in {some_of(odd)}. Give the "
            "model the settings in that folder's adapter_config.json."
        )
    with reporting(f"cannot load {str(folder)!r}"):
        peft.set_peft_model_state_dict(model, given)
