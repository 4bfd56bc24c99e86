"""Before a party's first command, has a person confirm the fingerprint of its study."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

from hushtorch.deployment import exposure, terms
from hushtorch.deployment.config import FORMAT_VERSION, ClusterConfig, WorkerConfig
from hushtorch.deployment.keys import STUDY_FILE
from hushtorch.deployment.logs import printable
from hushtorch.deployment.study import StudyMember, unpinned
from hushtorch.deployment.toml_files import TomlFile
from hushtorch.errors import ConfigError


def require_confirmed(path: Path, is_worker: bool, expected: str | None, asks: bool) -> None:
    """Pins the certificates that the config lacks. `expected` stands in for the person's answer.

    An organiser could send a folder that has them pinned already, or that has no study. So with
    `expected` or `asks`, nothing in the folder lets the check be skipped.
    """
    is_optional = expected is None and not asks
    file = TomlFile(path)
    if is_optional and not (file.folder / STUDY_FILE).exists():
        return
    config: WorkerConfig | ClusterConfig = (
        file.read(WorkerConfig, FORMAT_VERSION)
        if is_worker
        else file.read(ClusterConfig, FORMAT_VERSION)
    )
    if is_optional and not unpinned(file.folder, config):
        return
    member = StudyMember(file, config)
    certificates = member.certificates()
    fingerprint = member.study.fingerprint(certificates)
    if expected is None:
        _show(member, config, fingerprint)
        expected = _ask(path, is_worker, fingerprint)
    if re.sub(r"[\s:-]", "", expected.lower()) != fingerprint.replace("-", ""):
        raise ConfigError(
            "that is not the fingerprint of this folder's study, so nothing was pinned or started. "
            "If you typed it rightly, a certificate or a role here differs from the others'. Get "
            f"each party's certificate from that party, and compare your {STUDY_FILE} with theirs."
        )
    member.pin(certificates)


def fingerprint_in(path: Path, config: WorkerConfig) -> str | None:
    """For a party that asks later. It is None if there is no study, or the config has left it."""
    with contextlib.suppress(ConfigError):
        member = StudyMember(TomlFile(path), config)
        return member.study.fingerprint(member.certificates())
    return None


def _show(member: StudyMember, config: WorkerConfig | ClusterConfig, fingerprint: str) -> None:
    study, lines = member.study, ["The study's parties are:"]
    width = max(map(len, study.parties))
    for name in study.parties:
        roles = ", ".join(study.roles_of(name))
        lines.append(f"  {name:{width}}  {roles}{' (you)' * (name == config.name)}")
    if isinstance(config, WorkerConfig):  # Another party wrote it.
        lines += ["", *terms.of_worker(config)]
        for name, data in config.data.items():
            lines += [f"The data {name!r}, in {str(data.path)!r}:", *terms.of_data(config, data)]
        lines += [f"warning: {key}: {problem}" for key, problem in exposure.of_terms(config)]
    lines += ["", "The fingerprint of these roles, and of all their certificates, is", ""]
    lines += [f"  {fingerprint}", ""]
    lines += ["Compare all of it with the other parties, and not only with the organiser: on one"]
    lines += ["call, for instance. Do not compare it by the way that the certificates came."]
    print("\n".join(map(printable, lines)), flush=True)


def _ask(path: Path, is_worker: bool, fingerprint: str) -> str:
    if not (sys.stdin and sys.stdin.isatty()):
        command = "worker --config" if is_worker else "status --cluster"
        raise ConfigError(
            "the study's fingerprint is not confirmed, and there is no terminal to ask at. If the "
            f"other parties have the same, run `hushtorch {command} {shlex.quote(str(path))} "
            "--fingerprint THEIRS`."
        )
    try:
        answer = input("Do they all have the same? Answer yes or no, or paste theirs: ").strip()
    except EOFError:
        answer = ""
    if answer.lower() in ("", "n", "no"):
        raise ConfigError("the fingerprint is not confirmed, so nothing was pinned or started")
    return fingerprint if answer.lower() in ("y", "yes") else answer
