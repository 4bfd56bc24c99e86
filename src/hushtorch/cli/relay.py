"""`hushtorch relay`: serves until SIGTERM or Ctrl-C. It does not import torch."""

import argparse
import contextlib
import resource
import signal

from hushtorch.deployment.address import Address
from hushtorch.deployment.logs import log_to_stderr
from hushtorch.deployment.relay import Relay
from hushtorch.errors import ConfigError


def run(options: argparse.Namespace) -> None:
    log_to_stderr()
    try:
        address = Address.of(options.listen)
    except ConfigError as error:
        raise ConfigError(f"--listen: {error}") from None
    # Each link takes two descriptors, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    relay = Relay(address, options.certificates)
    signal.signal(signal.SIGHUP, lambda *_: relay.reload())
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: relay.stop())
    relay.serve()
