"""The parties that a relay admits: one for each NAME.crt in a folder."""

import contextlib
import logging
import ssl
from pathlib import Path

from hushtorch.deployment import keys
from hushtorch.deployment.expiry import expiry_warnings
from hushtorch.errors import ConfigError
from hushtorch.runtime.transport.tls import Identity

log = logging.getLogger("hushtorch")


class RelayRoster:
    names: dict[bytes, str]
    """The name for each certificate."""
    context: ssl.SSLContext

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ConfigError(
                f"--certificates: {str(folder)!r} is not a folder. Name one that has each party's "
                "NAME.crt."
            )
        self._folder, self._identity = folder, Identity()
        self.read()

    def read(self) -> None:
        """A file that cannot be used is logged and left out, so that it shuts out nobody else."""
        files, names = self._list_files(), {}
        for path in sorted(files):
            try:
                keys.require_name(path.stem)
                names[keys.read_certificate(path, path.stem)] = path.stem
            except ConfigError as error:
                log.warning("%s", error)
        # TLS needs one to trust even if the folder is empty. `names` still decides who gets in.
        self.context = self._identity.context([*names] or [self._identity.certificate], server=True)
        self._files, self.names = files, names
        for certificate, name in names.items():
            log.info("admitting %r, with the fingerprint %s", name, keys.fingerprint(certificate))
        if not names:
            log.warning("nobody is admitted until %r has a party's NAME.crt", str(self._folder))
        self.warn_of_expiry()

    def read_if_changed(self) -> None:
        if self._list_files() != self._files:
            self.read()

    def warn_of_expiry(self) -> None:
        for warning in expiry_warnings((name, each) for each, name in self.names.items()):
            log.warning("%s", warning)

    def _list_files(self) -> dict[Path, tuple[int, int]]:
        files = {}
        for path in self._folder.glob("*.crt"):
            with contextlib.suppress(OSError):  # It was removed meanwhile.
                status = path.stat()
                files[path] = status.st_ctime_ns, status.st_size
        return files
