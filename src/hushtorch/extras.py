"""Packages that only some commands need."""

import importlib.util

from hushtorch.errors import UsageError


def require_extra(extra: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise UsageError(
            f"this needs {' and '.join(missing)}, from the {extra!r} extra. "
            f'Run: pip install "hushtorch[{extra}]"'
        )
