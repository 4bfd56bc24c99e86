"""`hushtorch approve`: the owner approves or denies what would leave its worker."""

import argparse
import datetime
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hushtorch.cli.owner_state import open_state
from hushtorch.cli.request_text import describe, plan_rows, row
from hushtorch.errors import UsageError
from hushtorch.outputs import writing
from hushtorch.policy.log_entry import LogEntry, utc_now
from hushtorch.policy.state_folder import StateFolder

_Value = TypeVar("_Value")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_MOST_USES, _LAST_YEAR = 10**9, 9000
_RISK = (
    "It has secret inputs, which no plan can pin, as no worker sees them. If they are left free, "
    "the coordinator can choose them so that a result is one of your rows, and repeat that for "
    "every row, unasked."
)


def run(options: argparse.Namespace) -> None:
    terms = _terms(options)
    state = open_state(options)
    with writing(state.folder):
        if options.plans:
            _show_all(state.plans(), "Plan", "No plan is approved.")
        elif options.id is None:
            if options.deny or options.always or options.revoke:
                raise UsageError("say which one, by its id")
            _review_waiting(state)
        elif options.revoke:
            # A plan from an earlier hushtorch may have the id of a later one.
            for plan in _find(state.plans(), options.id, "approved plan"):
                state.revoke(plan)
            print("Revoked.")
        else:
            request, *_ = _find(state.waiting(), options.id, "waiting request")
            print(describe(request, "Request"))
            _answer(state, request, not options.deny, options.always, **terms)


def _terms(options: argparse.Namespace) -> dict[str, Any]:
    terms: dict[str, Any] = {"free_inputs": True} if options.free_inputs else {}
    if options.expires is not None:
        terms["expires"] = _expiry(options.expires)
    if options.uses is not None:
        terms["uses"] = _uses(str(options.uses))
    if terms and not options.always:
        flag = next(iter(terms)).replace("_", "-")
        raise UsageError(f"--{flag} is a term of a plan, so it needs an id and --always")
    return terms


def _expiry(text: str) -> datetime.datetime:
    """A date or a time with no zone is local, and a date means its start."""
    try:
        if span := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower()):
            when = utc_now() + datetime.timedelta(**{_UNITS[span[2]]: float(span[1])})
        else:
            when = datetime.datetime.fromisoformat(text.strip()).astimezone(datetime.UTC)
    except (ValueError, OverflowError):
        when = None
    if when is None or when.year > _LAST_YEAR:
        raise UsageError(
            f"a plan cannot expire at {text!r:.60}. Give a span, as in 45m, 12h or 30d, or a date, "
            f"as in {utc_now().year + 1}-06-30."
        )
    if when <= utc_now():
        raise UsageError(f"a plan that expires at {text!r} has ended already. Give a later time.")
    return when


def _uses(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,10}", text) and 1 <= int(text) <= _MOST_USES):
        raise UsageError(f"a plan has from 1 to {_MOST_USES:,} uses, not {text:.60}")
    return int(text)


def _review_waiting(state: StateFolder) -> None:
    requests = state.waiting()
    if not (requests and sys.stdin.isatty()):
        _show_all(requests, "Request", "Nothing is waiting.")
        if requests:
            print("To release one, run this again with its id. To refuse it, add --deny.")
        return
    for request in requests:
        print(describe(request, "Request"))
        always = " [a]lways for this plan," * bool(request.plan_kind)
        choice = _prompt(f"Release it? [y]es, [n]o,{always} or Enter to leave it").lower()
        if choice in ("a", "always") and always:
            _answer(state, request, True, True, **_prompt_for_terms(request))
        elif choice in ("y", "yes", "n", "no"):
            _answer(state, request, choice[0] == "y", False)
        elif choice:
            print("That is none of the choices, so it still waits.")


def _prompt_for_terms(request: LogEntry) -> dict[str, Any]:
    if is_open := request.plan_kind == "open":
        print(_RISK)
        question = "Leave them free? [y]es, or Enter to approve only this release"
        if _prompt(question).lower() not in ("y", "yes"):
            return {}
    return {
        "free_inputs": is_open,
        "expires": _prompt_for("Expires when? 12h, 30d, a date, or Enter for never", _expiry),
        "uses": _prompt_for("How many more uses? A number, or Enter for no limit", _uses),
    }


def _prompt_for(question: str, parse: Callable[[str], _Value]) -> _Value | None:
    while typed := _prompt(question):
        try:
            return parse(typed)
        except UsageError as error:
            print(error)
    return None


def _prompt(question: str) -> str:
    print(f"{question}: ", end="", flush=True)
    return sys.stdin.readline().strip()


def _show_all(entries: Sequence[LogEntry], title: str, if_none: str) -> None:
    print("\n".join(describe(entry, title) for entry in entries) or if_none)


def _answer(
    state: StateFolder, request: LogEntry, approves: bool, always: bool, **terms: Any
) -> None:
    if plan := state.answer(request, approves, always, **terms):
        has_end = plan.plan_terms.expires or plan.plan_terms.uses
        print("Its plan:", *(row(*each) for each in plan_rows(plan)), sep="\n")
        print("Approved, and so is its plan." if has_end else "Approved for good.")
    elif always:
        print(f"Approved, but only this release: its plan is not kept. {_RISK}")
        print("To keep the plan all the same, answer the next request with --always --free-inputs.")
    else:
        print("Approved." if approves else "Denied.")


def _find(entries: Sequence[LogEntry], wanted: str, kind: str) -> list[LogEntry]:
    if found := [entry for entry in entries if entry.id == wanted]:
        return found
    known = ", ".join(str(entry.id) for entry in entries) or "none"
    raise UsageError(f"there is no {kind} {wanted!r}. The ones that there are: {known}")
