"""The layers that clients keep: `--save-personal`, and what `--save` lacks without them."""

import json
import os
import re
from argparse import Namespace
from pathlib import Path

from hushtorch import federated as fl
from hushtorch.cli.partial_weights import save_tensors
from hushtorch.cli.printing import note, print_line
from hushtorch.errors import UsageError
from hushtorch.outputs import require_writable, writing
from hushtorch.wording import counted

_INDEX = "clients.json"


def check_personal(options: Namespace, algorithm: fl.Algorithm) -> None:
    """It warns before the run, as the clients' layers are gone once a simulation has ended."""
    parts = algorithm._components
    keeps_layers = options.local or any(isinstance(each, fl.Ditto) for each in parts)
    if not (folder := options.save_personal):
        if keeps_layers and options.save and not options.cluster:
            note("Warning: --save omits the clients' own layers. --save-personal DIR writes them.")
        return
    if options.cluster:
        raise UsageError(
            "--save-personal does not go with --cluster: those layers never leave the workers. "
            "Each owner writes its own with `hushtorch personal`."
        )
    if not keeps_layers and all(type(each) in fl.ALGORITHMS.values() for each in parts):
        raise UsageError("--save-personal needs --local or --algorithm ditto")
    require_writable(folder / _INDEX if os.path.lexists(folder) else folder)
    with writing(folder):
        if folder.is_dir() and any(folder.iterdir()):
            raise UsageError(
                f"{str(folder)!r} is not empty, and two runs' clients would be mixed up in it: "
                "give --save-personal a new folder"
            )


def note_shared_model(options: Namespace, algorithm: fl.Algorithm, result: fl.Result) -> None:
    has_ditto = any(isinstance(each, fl.Ditto) for each in algorithm._components)
    if options.local:
        lack = f"The layers of --local {','.join(options.local)} are untrained in it."
    elif has_ditto or result.personal:
        lack = "The scores above are of the clients' personal models."
    else:
        return
    if options.cluster:
        fix = (
            "Each owner gets its own with: hushtorch personal --config FILE --data NAME --save FILE"
        )
    elif options.save_personal:
        fix = f"Load a client's file from {options.save_personal} on top of it."
    else:
        fix = "--save-personal DIR writes each client's own."
    note(f"Warning: {options.save} is only the shared model. {lack} {fix}")


def save_personal(result: fl.Result, folder: Path) -> None:
    everyone = result.personal or {}
    if not (trained := {client: own for client, own in everyone.items() if own}):
        note(f"Warning: no client kept layers of its own, so {folder} was not written.")
        return
    with writing(folder):
        folder.mkdir(exist_ok=True)
    index = {}
    for number, (client, own) in enumerate(trained.items()):
        # An id is any text. The number keeps apart those that look alike once they are made safe.
        name = f"{number}-{re.sub('[^A-Za-z0-9_]', '_', str(client))[:40]}.pt"
        save_tensors(own, folder / name)
        index[name] = client
    with writing(folder / _INDEX):
        (folder / _INDEX).write_text(json.dumps(index, indent=1) + "\n", "utf-8")
    text = f"{counted(len(index), 'file')} written to {folder}, and listed in {_INDEX}"
    untrained = len(everyone) - len(trained)
    print_line(
        "Personal", text + f"; {counted(untrained, 'client')} never trained" * bool(untrained)
    )
