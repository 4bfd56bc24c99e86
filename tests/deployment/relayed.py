"""Real workers that reach each other, and are reached, through a real relay."""

import shutil
import tomllib

from parties import Parties, free_ports, is_running, launch, toml, wait_for


def edit(path, change):
    """Rewrites a TOML file, after `change` has altered its table."""
    table = tomllib.loads(path.read_text())
    change(table)
    path.write_text(toml(table))


class RelayedParties(Parties):
    """Only the workers in `listening` listen. `kill`, `signal` and `log` also take "relay"."""

    def __init__(self, root, workers, coordinators=("analyst",), listening=(), **options):
        super().__init__(root, workers, coordinators, **options)
        (self.ports["relay"],) = free_ports(1)
        self.certificates = root / "relay"
        self.certificates.mkdir()
        for name in {*workers, *coordinators}:
            shutil.copy(root / name / f"{name}.crt", self.certificates)
        self.relay = f"127.0.0.1:{self.ports['relay']}"

        def use_relay(table):
            table["relay"] = self.relay
            if table["name"] not in listening:
                table.pop("listen", None)
            for name, party in (table.get("peers") or table.get("workers") or {}).items():
                if name not in listening:
                    party.pop("address", None)

        for path in [*map(self.config, self.names), *map(self.cluster_file, coordinators)]:
            edit(path, use_relay)

    def __enter__(self):
        self.start_relay()
        return super().__enter__()

    def start_relay(self, program=None):
        before = len(self.log("relay"))
        arguments = ["relay", "--listen", self.relay, "--certificates", self.certificates]
        self.pids["relay"] = pid = launch(arguments, self.certificates / "worker.log", program)
        wait_for(lambda: "listening" in self.log("relay")[before:] or not is_running(pid))
        assert is_running(pid), self.log("relay")
