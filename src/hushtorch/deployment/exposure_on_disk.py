"""Finds where a worker's state folder, keys or permissions undo what its config protects."""

import stat
from pathlib import Path

from hushtorch.deployment import keys
from hushtorch.deployment.config_files import WorkerSetup
from hushtorch.deployment.exposure import Gaps
from hushtorch.deployment.toml_files import joined
from hushtorch.errors import HushError
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import DEFAULT_MIN_ROWS
from hushtorch.policy.log_entry import LogEntry
from hushtorch.policy.state_folder import StateFolder
from hushtorch.wording import listed


def of_setup(setup: WorkerSetup) -> Gaps:
    for check in (_loose_plans, _renamed, _permissions, _shared_keys):
        try:
            yield from check(setup)
        except (HushError, OSError) as error:  # Whoever checks may not be who runs the worker.
            yield "state", f"it cannot be checked in full: {error}"


def plans_in_force(setup: WorkerSetup, name: str) -> list[LogEntry]:
    """The approved plans by which results of this data set leave unasked."""
    data = setup.config.data[name]
    needs_pins = data.is_strict and data.kind != "weights"
    return [
        plan
        for plan in StateFolder(setup.state).plans()
        if name in plan.release.data and plan.coordinator in setup.config.coordinators_of(data)
        if not plan.plan_terms.why_ended() and not (needs_pins and plan.plan_terms.kind == "ops")
    ]


def _loose_plans(setup: WorkerSetup) -> Gaps:
    for name, data in setup.config.data.items():
        is_private = data.kind != "weights" and data.policy != "open"
        for plan in plans_in_force(setup, name) if is_private else ():
            revoke = f"Withdraw it with `hushtorch approve {plan.id} --revoke`"
            if plan.plan_terms.kind == "ops":
                yield (
                    joined("data", name),
                    f"the approved plan {plan.id} pins neither its public operands nor the other "
                    "owners, so with other weights or indices it gives single rows, unasked. "
                    f"{revoke}, or add min_rows = {DEFAULT_MIN_ROWS}, which ends all such plans.",
                )
            elif plan.plan_terms.kind == "open":
                yield (
                    joined("data", name),
                    f"the approved plan {plan.id} leaves the coordinator's secret inputs free, so "
                    f"they may pick out single rows, whatever `min_rows` is. {revoke}, unless you "
                    f"trust {plan.coordinator!r} with them.",
                )


def _renamed(setup: WorkerSetup) -> Gaps:
    spenders = BudgetLedger(setup.state).names()
    new = [name for name, data in setup.config.data.items() if data.privacy]
    if gone := [name for name in spenders if name not in setup.config.data]:
        for name in [name for name in new if name not in spenders]:
            yield (
                f"{joined('data', name)}.privacy",
                f"a budget goes by the data set's name, so what {listed(gone)} spent does not "
                "count here. If these are the same rows, keep the old name.",
            )


def _permissions(setup: WorkerSetup) -> Gaps:
    key = setup.config.key or setup.folder / f"{setup.config.name}.key"
    if _mode(key) & (stat.S_IRWXG | stat.S_IRWXO):
        yield (
            "key",
            f"other users have access to {str(key)!r}, and with it they can pose as this worker. "
            "Run chmod 600 on it.",
        )
    if (mode := _mode(setup.state)) & (stat.S_IRWXG | stat.S_IRWXO):
        can = "read what was asked for and released"
        if mode & (stat.S_IWGRP | stat.S_IWOTH):
            can = "approve requests, and reset the privacy budget"
        yield (
            "state",
            f"other users have access to {str(setup.state)!r}, so they may be able to {can}. Run "
            "chmod 700 on it, unless they are your approvers.",
        )
    if _mode(setup.folder) & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        yield (
            "coordinators",
            f"every user can write to {str(setup.folder)!r}, and so replace this config or a "
            "certificate. Run chmod o-w on it.",
        )


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def _shared_keys(setup: WorkerSetup) -> Gaps:
    parties = [("certificate", setup.config.name, setup.identity.certificate)]
    for table, endpoints in [("coordinators", setup.coordinators), ("peers", setup.peers)]:
        parties += [(joined(table, name), name, end.certificate) for name, end in endpoints.items()]
    names: dict[bytes, str] = {}
    for key, name, certificate in parties:
        if (first := names.setdefault(keys.public_key(certificate), name)) != name:
            yield (
                key,
                f"{name!r} has the same key as {first!r}, so one party has both roles. Each must "
                "make a key of its own.",
            )
