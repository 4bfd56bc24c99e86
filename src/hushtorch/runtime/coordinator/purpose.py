"""What a script says that its releases are for. Owners are shown it as a claim."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from hushtorch.errors import UsageError

LONGEST_PURPOSE = 200
stated_purpose: ContextVar[str | None] = ContextVar("stated_purpose", default=None)


@contextlib.contextmanager
def stating(purpose: str | None) -> Iterator[None]:
    """The releases in this block have this purpose. None keeps that of an outer block."""
    if purpose is not None and not isinstance(purpose, str):
        raise UsageError(f"purpose must be text, not {type(purpose).__name__}")
    line = " ".join((purpose or "").split())
    if len(line) > LONGEST_PURPOSE:
        raise UsageError(
            f"the purpose has {len(line):,} characters, past the limit of {LONGEST_PURPOSE}. "
            "Shorten it."
        )
    token = stated_purpose.set(line or stated_purpose.get())
    try:
        yield
    finally:
        stated_purpose.reset(token)
