"""A study's roles, and the one fingerprint by which each party checks all of its certificates.

Whoever organises a study passes the certificates on, and could put its own in their place. So they
arrive in a folder that no config reads. They are pinned, by a copy beside the party's config, only
once a person has compared the fingerprint with the other parties.
"""

import hashlib
import os
import ssl
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from hushtorch.deployment import keys
from hushtorch.deployment.config import ClusterConfig, PartyConfig, WorkerConfig
from hushtorch.deployment.keys import STUDY_FILE
from hushtorch.deployment.toml_files import TomlFile, joined
from hushtorch.errors import ConfigError
from hushtorch.outputs import writing
from hushtorch.wording import listed

FORMAT_VERSION = 1
CERTIFICATES = "certificates"
_DIGITS = 48
"""An organiser who shows two parties different certificates needs only a collision: 2^96 tries."""


class Study(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The content of `study.toml`, which is the same for every party."""

    version: int = FORMAT_VERSION
    owners: list[str]
    holders: list[str]
    dealer: str
    coordinator: str
    certificates: Path | None = None
    """Where they are collected. By default `certificates`, in the party's folder or beside it."""

    @staticmethod
    def read(folder: Path) -> "Study":
        file = TomlFile(folder / STUDY_FILE)
        study = file.read(Study, FORMAT_VERSION)
        with file.at("a party's name"):
            for name in study.parties:
                keys.require_name(name)
        return study

    @property
    def workers(self) -> list[str]:
        return [*dict.fromkeys([*self.owners, *self.holders, self.dealer])]

    @property
    def parties(self) -> list[str]:
        return [*dict.fromkeys([*self.workers, self.coordinator])]

    def roles_of(self, name: str) -> list[str]:
        roles = {
            "owner": self.owners,
            "holder": self.holders,
            "dealer": [self.dealer],
            "coordinator": [self.coordinator],
        }
        return [role for role, names in roles.items() if name in names]

    def collection(self, folder: Path) -> Path:
        """The folder of certificates that are not yet confirmed, for the party in `folder`."""
        own, beside = folder / CERTIFICATES, folder.resolve().parent / CERTIFICATES
        return self.certificates or (beside if beside.is_dir() and not own.is_dir() else own)

    def fingerprint(self, certificates: Mapping[str, bytes]) -> str:
        parties = [(name, self.roles_of(name), certificates[name]) for name in sorted(self.parties)]
        digits = hashlib.sha256(msgspec.json.encode(["hushtorch study 1", parties])).hexdigest()
        return "-".join(digits[start : start + 4] for start in range(0, _DIGITS, 4))


class StudyMember:
    """One party's config, and the study that lies beside it."""

    def __init__(self, file: TomlFile, config: WorkerConfig | ClusterConfig) -> None:
        self._file, self._config = file, config
        self.study = Study.read(file.folder)
        self._require_same_roles()

    def certificates(self) -> dict[str, bytes]:
        """Those that the config will use: any that are pinned, and the rest as collected."""
        folder, own = self._file.folder, self._config.name
        collection = self.study.collection(folder)
        paths = {name: folder / f"{name}.crt" for name in self.study.parties}
        if not os.path.lexists(paths[own]):
            raise ConfigError(
                f"{own!r} has no key yet. Run `hushtorch certs {own}` in {str(folder)!r}."
            )
        for name in unpinned(folder, self._config):
            paths[name] = collection / f"{name}.crt"
        if missing := [path.name for path in paths.values() if not os.path.lexists(path)]:
            raise ConfigError(
                f"the study's certificates are not all here: {str(collection)!r} lacks "
                f"{listed(missing)}. Get them from the organiser, and put them there."
            )
        found = {name: keys.read_certificate(path, name) for name, path in paths.items()}
        for name, path in paths.items():
            sent = collection / f"{name}.crt"
            if os.path.lexists(sent) and keys.read_certificate(sent, name) != found[name]:
                fix = f"If {name!r} has a new key, remove the first."
                if name == own:
                    fix = "The others would trust another key than yours: hand out the first."
                raise ConfigError(f"{str(path)!r} and {str(sent)!r} differ. {fix}")
        return found

    def pin(self, certificates: Mapping[str, bytes]) -> None:
        """Writes what was confirmed, as the collected files may have changed since."""
        for name in unpinned(self._file.folder, self._config):
            path = self._file.folder / f"{name}.crt"
            with writing(path), path.open("x") as file:
                file.write(ssl.DER_cert_to_PEM_cert(certificates[name]))

    def _require_same_roles(self) -> None:
        """Else a fingerprint would vouch for roles that the config does not have."""
        study, config = self.study, self._config
        if isinstance(config, ClusterConfig):
            self._require("name", [config.name], [study.coordinator])
            self._require("workers", config.workers, study.workers)
            self._require("holders", config.holders, study.holders)
            self._require("dealer", [config.dealer or study.dealer], [study.dealer])
        else:
            self._require("coordinators", config.coordinators, [study.coordinator])
            self._require("peers", [config.name, *config.peers], study.workers)
            for name, data in config.data.items():
                key = joined("data", name)
                self._require(f"{key}.holders", data.holders or study.holders, study.holders)
                self._require(f"{key}.dealer", [data.dealer or study.dealer], [study.dealer])
                self._require(f"{key}.owners", data.owners or study.owners, study.owners)
        named = [(f"{key}.", name, party.certificate) for key, name, party in _others(config)]
        for prefix, name, path in [("", config.name, config.certificate), *named]:
            if path not in (None, self._file.folder / f"{name}.crt"):
                problem = f"the fingerprint covers only {name}.crt beside this file. Remove it."
                self._file.refuse(f"{prefix}certificate", problem)

    def _require(self, key: str, found: Collection[str], wanted: Collection[str]) -> None:
        if {*found} != {*wanted}:
            self._file.refuse(
                key,
                f"it gives {listed([*found]) or 'nobody'}, but {STUDY_FILE} has "
                f"{listed([*wanted])}. Make them agree.",
            )


def unpinned(folder: Path, config: WorkerConfig | ClusterConfig) -> list[str]:
    """The other parties whose certificates are not where the config looks for them."""
    paths = {
        name: party.certificate or folder / f"{name}.crt" for _, name, party in _others(config)
    }
    return [name for name, path in paths.items() if not os.path.lexists(path)]


def _others(config: WorkerConfig | ClusterConfig) -> list[tuple[str, str, PartyConfig]]:
    tables = ["workers"] if isinstance(config, ClusterConfig) else ["coordinators", "peers"]
    return [
        (joined(table, name), name, party)
        for table in tables
        for name, party in getattr(config, table).items()
        if name != config.name
    ]
