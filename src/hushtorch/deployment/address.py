"""A host and a port, and listening there. The relay uses this, so it does not import torch."""

import re
import socket
from typing import NamedTuple

from hushtorch.errors import ConfigError

_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.-]+))?:)?(?P<port>[0-9]{1,5})")
_LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def of(text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        if not match or int(match["port"]) > 65535 or not _is_host(match["v6"] or match["host"]):
            raise ConfigError(f'write a host and a port, like "10.0.0.5:8777", not {text!r}')
        return Address(match["v6"] or match["host"] or _LOOPBACK, int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_host(host: str | None) -> bool:
    try:
        (host or "").encode("idna")  # The socket module encodes a host in this way.
    except UnicodeError:
        return False
    return True


def listen_on(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=512)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {address}: {error.strerror}. Name a free port, on an "
            "address of this machine."
        ) from None
    listener.setblocking(False)
    return listener
