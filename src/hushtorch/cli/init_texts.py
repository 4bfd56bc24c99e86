"""The configs and the instructions that `hushtorch init` writes."""

import json
import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from hushtorch.deployment.config import FORMAT_VERSION, DataConfig
from hushtorch.deployment.config_files import Address
from hushtorch.deployment.study import CERTIFICATES, Study

SCHEMA_FILE = "schema.json"
_WRAPPER = textwrap.TextWrapper(96, "", "   ", break_long_words=False, break_on_hyphens=False)


class StudyOutline(NamedTuple):
    study: Study
    data_name: str
    data: DataConfig
    relay: Address | None
    addresses: Mapping[str, Address]
    has_certificates: bool
    """Whether every party has made its key already."""


def study(study: Study) -> str:
    lines = [
        "# The study's roles, which are the same for every party. Its fingerprint covers them."
    ]
    lines += [_line(key, value) for key, value in msgspec.structs.asdict(study).items() if value]
    return _text(lines)


def worker(outline: StudyOutline, name: str) -> str:
    study = outline.study
    lines = [
        f"# The config of {name}'s worker. To see what it lets out, run",
        "#   hushtorch worker --config worker.toml --check",
        *_head(outline, name),
    ]
    if not outline.relay:
        comment = 'Behind NAT, write "0.0.0.0:PORT".'
        lines.append(_line("listen", outline.addresses[name], comment))
    lines += ["", "# Who may send it commands. A party is known by NAME.crt, beside this file."]
    lines += [f"[coordinators.{_key(study.coordinator)}]"]
    lines += ["", "# The other workers.", "[peers]"]
    lines += [_party(outline, peer) for peer in study.workers if peer != name]
    if name in study.owners:
        lines += ["", f"[data.{_key(outline.data_name)}]", *_table(outline.data), ""]
        lines += _terms(outline.data)
    return _text(lines)


def cluster(outline: StudyOutline) -> str:
    study = outline.study
    lines = ["# How the coordinator reaches the workers.", *_head(outline, study.coordinator)]
    lines += [_line("holders", study.holders), _line("dealer", study.dealer)]
    lines += ["", "# A worker is known by NAME.crt, beside this file.", "[workers]"]
    return _text(lines + [_party(outline, name) for name in study.workers])


def _head(outline: StudyOutline, name: str) -> list[str]:
    lines = [_line("version", FORMAT_VERSION), _line("name", name)]
    if outline.relay:
        lines.append(_line("relay", outline.relay, "It only dials out, to this address."))
    return lines


def _party(outline: StudyOutline, name: str) -> str:
    return _line(name, {} if outline.relay else {"address": outline.addresses[name]})


def _table(data: DataConfig) -> list[str]:
    lines = [_line("path", data.path, "Your own file. Paths start at this folder.")]
    if data.schema:
        lines.append(_line("schema", SCHEMA_FILE, "The columns' types and ranges. It is public."))
    else:
        comment = "Needed for categories, dates or gaps: see `hushtorch schema`."
        lines.append(_line("schema", SCHEMA_FILE, comment, is_on=False))
    if data.label is None:
        lines.append(_line("labelled", False, "To train, put the next two lines in its place."))
        lines.append(_line("label", "outcome", is_on=False))
        return [*lines, _line("classes", ["ill", "well"], is_on=False)]
    lines.append(_line("label", data.label))
    if data.classes:
        lines.append(_line("classes", data.classes, "Every label that may occur."))
    return lines + [_line("task", data.task)] * bool(data.task)


def _terms(data: DataConfig) -> list[str]:
    meaning = {
        "ask": "What `allow` does not list waits for `hushtorch approve`.",
        "aggregate": "Noisy federated sums leave unasked, within the budget.",
    }
    lines = [
        _line("policy", data.policy, meaning[data.policy]),
        _line("holders", data.holders, "Only these get shares of the data."),
        _line("dealer", data.dealer),
        _line("min_rows", data.min_rows, "Nothing leaves unasked that rests on fewer rows."),
        _line("pointers", data.pointers, "Whether a coordinator may run ops on the plain rows."),
    ]
    if data.policy == "aggregate":
        lines.append(_line("owners", data.owners))
        lines.append(_line("at_least", data.at_least, "A sum must cover all of the owners."))
        lines.append(_line("models", data.models, "The only models that it will train."))
    allow = data.allow or ["describe", "crosstab", "histogram"]
    comment = "These leave unasked. Set `privacy` with them."
    lines.append(_line("allow", allow, comment, is_on=bool(data.allow)))
    budget = msgspec.to_builtins(data.privacy) or {"epsilon": 3.0, "delta": 1e-5}
    comment = "One row's budget, over all sessions."
    return [*lines, _line("privacy", budget, comment, is_on=bool(data.privacy))]


def _line(key: str, value: object, comment: str = "", is_on: bool = True) -> str:
    line = f"{'' if is_on else '# '}{_key(key)} = {_value(value)}"
    return f"{line:34}  # {comment}" if comment else line


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: object) -> str:
    """For printable text, numbers and lists, JSON's notation is also TOML's."""
    if isinstance(value, dict):
        inner = ", ".join(f"{_key(key)} = {_value(each)}" for key, each in value.items())
        return f"{{ {inner} }}" if inner else "{}"
    return json.dumps(
        str(value) if isinstance(value, Path | Address) else value, ensure_ascii=False
    )


def _text(lines: Sequence[str]) -> str:
    return "\n".join(lines) + "\n"


def steps(outline: StudyOutline, name: str) -> str:
    study, todo = outline.study, []
    if outline.has_certificates:
        todo.append(f"Put these files beside {name}.key and {name}.crt, which you made earlier.")
    else:
        exchange = (
            f"Send {name}.crt to the organiser. When the folder `{CERTIFICATES}` comes back, put "
            "it in this one."
        )
        if study.certificates:
            exchange = f"It also puts {name}.crt in {study.certificates}, for the other parties."
        todo.append(
            f"On your own machine, make your key. {name}.key never leaves it. {exchange}\n"
            f"hushtorch certs {name}"
        )
    if name in study.owners:
        todo.append(
            f"Put your data in {outline.data.path}, or change `path` in worker.toml. Read that "
            "config, and any .py file here: you decide what runs on your data, and what leaves."
        )
    check = (
        "It first shows the study's fingerprint. Compare that with the other parties, on one call "
        "for instance, and confirm it. From then on, leave out --confirm."
    )
    if name == study.coordinator:
        todo.append(f"See who is up. {check}\nhushtorch status --cluster cluster.toml --confirm")
    else:
        todo.append(f"Start your worker. {check}\nhushtorch worker --config worker.toml --confirm")
    if name in study.owners:
        todo.append("Later, answer each request.\nhushtorch approve --config worker.toml")
    return _numbered(f"Next steps for {name} ({', '.join(study.roles_of(name))})", todo)


def relay_steps(outline: StudyOutline) -> str:
    assert outline.relay
    todo = []
    if not (outline.has_certificates or outline.study.certificates):
        todo.append(f"Get the folder `{CERTIFICATES}` from the organiser, and put it in this one.")
    host = outline.relay.host
    is_local = host in ("127.0.0.1", "::1", "localhost")
    listen = Address(host if is_local else "::" if ":" in host else "0.0.0.0", outline.relay.port)
    command = ["hushtorch", "relay", "--listen", str(listen), "--certificates"]
    todo.append(
        f"On the machine that the parties reach as {outline.relay}, open that one port, and start "
        "the relay. It can read nothing that it carries.\n"
        + shlex.join([*command, str(outline.study.certificates or CERTIFICATES)])
    )
    return _numbered("Next steps for the relay", todo)


def organiser_steps(
    outline: StudyOutline, root: Path, folders: Sequence[str], collection: Path
) -> str:
    todo = ["Give each party its folder. NEXT.txt there says what to run."]
    if outline.study.certificates:
        names = [n for n in outline.study.parties if not (collection / f"{n}.crt").exists()]
        todo.append(
            f"{collection} still lacks the certificates of {', '.join(names)}. So the parties will "
            "use it as a shared folder: each must be able to read it, and to add its file."
        )
    elif not outline.has_certificates:
        todo.append(
            f"Each sends you its .crt file. Put them in {collection}, and send that folder to all."
        )
    todo.append("Each party is shown a fingerprint. They compare it with each other.")
    text = _numbered(f"Wrote {', '.join(folders)} in {root}. Next:", todo)
    if outline.addresses and {each.host for each in outline.addresses.values()} == {"127.0.0.1"}:
        text += "\nThese configs work on one machine. For several, give --relay or --addresses.\n"
    return text


def _numbered(title: str, steps: Sequence[str]) -> str:
    """A step's second line is a command."""
    lines = [title]
    for number, step in enumerate(steps, 1):
        text, _, command = step.partition("\n")
        lines += ["", *_WRAPPER.wrap(f"{number}. {text}")]
        lines += ["", f"       {command}"] if command else []
    return _text(lines)
