"""Warns of certificates that will soon expire, in time to hand out new ones."""

from collections.abc import Iterable

from hushtorch.deployment import keys

REMINDER_SECONDS = 86_400
"""How often a worker or a relay repeats the warnings."""


def expiry_warnings(certificates: Iterable[tuple[str, bytes]]) -> list[str]:
    """A warning for each (name, certificate) that is out of date, or soon will be."""
    warnings = []
    for name, certificate in dict.fromkeys(certificates):
        if reason := keys.why_invalid(certificate):
            warnings.append(f"the certificate of {name!r} {reason}, so it will be refused")
        elif reason := keys.why_expiring(certificate):
            warnings.append(
                f"the certificate of {name!r} {reason}. Before then, {name!r} must make a new one "
                "with `hushtorch certs`, and hand it out."
            )
    return warnings
