"""A wrong config or cluster file names the file, the key and the fix."""

import random
import shutil
import socket
import ssl

import pytest
from callers import impostor, install

import hushtorch as sy
from hushtorch.cli.main import main
from hushtorch.deployment import keys
from hushtorch.deployment.config_files import Address, read_cluster_setup, read_setup
from hushtorch.errors import ConfigError

# Files like these two are in use, so they must always load. Do not edit them.
WORKER = """\
version = 1
name = "north"
inbox = "results"

[coordinators.analyst]

[peers.south]
address = "127.0.0.1:8778"
certificate = "south.crt"

[data.patients]
path = "rows.csv"
description = "Zürich"
label = "y"
classes = ["ill", "well"]
policy = "aggregate"
holders = ["north", "south"]
dealer = "dealer"
owners = ["north", "east"]
at_least = 2

[limits]
sessions = 4
timeout_seconds = 2.5
"""
CLUSTER = """\
version = 1
name = "analyst"
holders = ["north", "south"]
dealer = "dealer"
timeout_seconds = 10

[workers.north]
address = "127.0.0.1:8777"

[workers.south]
address = "localhost:8778"

[workers.dealer]
address = "[::1]:8779"
certificate = "dealer.crt"
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("north", "south", "dealer", "analyst"):
        keys.make_keys(name, folder)
    keys.make_keys("north", folder / "other")
    keys.make_keys("north", folder / "old", days=-0.5)
    (folder / "rows.csv").write_text("a,y\n1,ill\n2,well\n")
    (folder / "worker.toml").write_text(WORKER, "utf-8")
    (folder / "cluster.toml").write_text(CLUSTER)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "files")


def test_files_of_version_1_load(folder):
    setup, cluster = read_setup(folder / "worker.toml"), read_cluster_setup(folder / "cluster.toml")
    assert setup.listen == ("127.0.0.1", 8777)
    assert (setup.state, setup.config.inbox) == (folder / "north-state", folder / "results")
    assert setup.peers["south"] == (cluster.workers["south"].certificate, ("127.0.0.1", 8778))
    assert setup.coordinators["analyst"].certificate == cluster.identity.certificate
    data, limits = setup.config.data["patients"], setup.config.limits
    assert (data.path, data.policy, data.at_least) == (folder / "rows.csv", "aggregate", 2)
    assert (limits.sessions, limits.timeout_seconds, limits.frame_mb) == (4, 2.5, 4096)
    assert (cluster.config.holders, cluster.config.dealer) == (["north", "south"], "dealer")
    assert cluster.workers["dealer"].address == ("::1", 8779)


@pytest.mark.parametrize("text", ["8777", ":8777"])
def test_a_port_alone_is_on_loopback(text):
    assert Address.of(text) == ("127.0.0.1", 8777)


def refusal(read, path, text, right, wrong):
    assert text.count(right) == 1
    path.write_text(text.replace(right, wrong), "utf-8")
    with pytest.raises(ConfigError) as caught:
        read(path)
    return str(caught.value)


TOP, DATA, ADDRESS = 'inbox = "results"', "data.patients.", 'like "10.0.0.5:8777"'
HOLDERS = 'holders = ["north", "south"]'


@pytest.mark.parametrize(
    ("right", "wrong", "key", "fix"),
    [
        ("version = 1", "version = 3", "version", "upgrade hushtorch"),
        ("version = 1", 'version = "1"', "version", "write a whole number"),
        (TOP, 'device = "gpu"', "device", 'write "cpu", "cuda"'),
        ('name = "north"', "", "name", "Add it, as text in quotes"),
        ('name = "north"', 'name = "a/b"', "name", "Use up to 64 letters"),
        ('name = "north"', 'name = "west"', "certificate", "`hushtorch certs west`"),
        (TOP, 'lisen = "1"', "lisen", "Did you mean listen?"),
        (TOP, "xyz = 1", "xyz", "Here, use version, name"),
        (TOP, "listen = 8777", "listen", "write text in quotes"),
        (TOP, 'listen = "0.0.0.0"', "listen", ADDRESS),
        (TOP, 'listen = "a:70000"', "listen", ADDRESS),
        (TOP, 'listen = "10.0..5:80"', "listen", ADDRESS),
        (TOP, 'listen = "https://a:80"', "listen", ADDRESS),
        (TOP, 'state = ""', "state", "write a path in quotes"),
        (TOP, 'key = "none.key"', "key", "`hushtorch certs north`"),
        (TOP, 'key = "north.crt"', "key", "name north.key"),
        (TOP, 'key = "other/north.key"', "key", "made together"),
        (TOP, 'certificate = "north.key"', "certificate", "a private key: name the file north.crt"),
        (TOP, 'certificate = "old/north.crt"', "certificate", "Make a new one"),
        (TOP, f'certificate = "{"n" * 300}"', "certificate", "`hushtorch certs north`"),
        ("[coordinators.analyst]", "", "coordinators", "Add it, as a table"),
        ("[coordinators.analyst]", "[coordinators]", "coordinators", "[coordinators.analyst]"),
        ("[coordinators.analyst]", 'coordinators = ["a"]', "coordinators", "write a table"),
        ("[coordinators.analyst]", "[coordinators.x]", "coordinators.x.certificate", "Put the"),
        ("[peers.south]", "[peers.north]", "peers.north", "Remove it"),
        ("[peers.south]", "[[peers.south]]", "peers.south", "write a table"),
        ("[peers.south]", '[peers."a b"]', "peers.'a b'", "Use up to 64 letters"),
        ("south.crt", "dealer.crt", "peers.south.certificate", "Name that party's own file"),
        ("south.crt", "rows.csv", "peers.south.certificate", "name the file south.crt"),
        ("127.0.0.1:8778", "south", "peers.south.address", ADDRESS),
        ("rows.csv", "none.csv", DATA + "path", "Paths start at this file"),
        ("rows.csv", "n" * 300, DATA + "path", "Paths start at this file"),
        ('"aggregate"', '"public"', DATA + "policy", 'one of "aggregate", "ask", "open"'),
        ('classes = ["ill", "well"]', "", DATA + "classes", "list every label"),
        ('["ill", "well"]', '"ill"', DATA + "classes", "write a list"),
        (HOLDERS, 'holders = ["north", "north"]', DATA + "holders", "two or more, each once"),
        (HOLDERS, 'holders = ["north", "west"]', DATA + "holders", "Add [peers.west]"),
        (HOLDERS, "", DATA + "holders", "name the holders too"),
        ('dealer = "dealer"', 'dealer = "south"', DATA + "dealer", "Name a party that is none"),
        ('["north", "east"]', '["west", "east"]', DATA + "owners", "with 'north'"),
        ("at_least = 2", "at_least = 3", DATA + "at_least", "from 2 to 2"),
        ("at_least = 2", "at_least = 1", DATA + "at_least", "a whole number from 2"),
        ("sessions = 4", "sessions = 0", "limits.sessions", "a whole number from 1"),
        ("sessions = 4", 'memory_mb = "4G"', "limits.memory_mb", "a whole number"),
        ("sessions = 4", f"memory_mb = {2**62}", "limits.memory_mb", "to 1,000,000,000"),
        ("2.5", "nan", "limits.timeout_seconds", "a number from 1"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_config(folder, right, wrong, key, fix):
    message = refusal(read_setup, folder / "worker.toml", WORKER, right, wrong)
    assert message.startswith(f"{folder / 'worker.toml'}: {key}: ") and fix in message


@pytest.mark.parametrize(
    ("right", "wrong", "key", "fix"),
    [
        ("version = 1", "version = 3", "version", "upgrade hushtorch"),
        ("timeout_seconds", "timeout", "timeout", "Did you mean timeout_seconds?"),
        ("= 10", "= 0.1", "timeout_seconds", "a number from 1"),
        (HOLDERS, 'holders = ["north"]', "holders", "name two or more"),
        (HOLDERS, 'holders = ["north", "west"]', "holders", "Add [workers.west]"),
        ('dealer = "dealer"', 'dealer = "north"', "dealer", "Name a party that is none"),
        ('dealer = "dealer"', 'dealer = "west"', "dealer", "Add [workers.west]"),
        ('address = "localhost:8778"', "", "workers.south.address", ADDRESS),
        ("[::1]:8779", "::1:8779", "workers.dealer.address", ADDRESS),
        ("dealer.crt", "none.crt", "workers.dealer.certificate", "Put the certificate"),
        (CLUSTER[CLUSTER.index("[workers") :], "[workers]", "workers", "[workers.north]"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_cluster_file(folder, right, wrong, key, fix):
    message = refusal(sy.connect, folder / "cluster.toml", CLUSTER, right, wrong)
    assert message.startswith(f"{folder / 'cluster.toml'}: {key}: ") and fix in message


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        ("inbox = “results”", "line 3, column 9). Text needs straight quotes"),
        ('inbox = "C:\\data"', "backslashes needs 'single' ones"),
        ("inbox = " + "[" * 5000, "not valid TOML"),
        ("inbox = " + "9" * 5000, "not valid TOML"),
        ("#" * 2**20, "past the limit of 1 MiB"),
    ],
    ids=lambda text: text[:16],
)
def test_a_file_that_is_not_toml(folder, wrong, text):
    message = refusal(read_setup, folder / "worker.toml", WORKER, TOP, wrong)
    assert message.startswith(str(folder / "worker.toml")) and text in message


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "cp1251"])
def test_a_config_that_is_not_in_utf_8_is_refused(folder, encoding):
    (folder / "worker.toml").write_text("# \N{SECTION SIGN}1\n", encoding)
    with pytest.raises(ConfigError, match=r"worker\.toml, line 1 .* Save it as UTF-8"):
        read_setup(folder / "worker.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(folder, encoding):
    expected = read_setup(folder / "worker.toml")
    for name in ("worker.toml", "north.key", "north.crt", "south.crt"):
        saved_as = "utf-8-sig" if name == "worker.toml" else encoding
        (folder / name).write_text((folder / name).read_text("utf-8"), saved_as, newline="\r\n")
    setup = read_setup(folder / "worker.toml")
    assert (setup.config, setup.peers) == (expected.config, expected.peers)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_certificate_with_any_byte_changed_is_refused_as_it_is_read(tmp_path):
    identity, path, rng = impostor("south"), tmp_path / "south.crt", random.Random(0)
    install(identity, "south", tmp_path)
    assert keys.read_certificate(path, "south") == identity.certificate
    for place in range(len(identity.certificate)):
        damaged = bytearray(identity.certificate)
        damaged[place] ^= rng.randrange(1, 256)
        path.write_text(ssl.DER_cert_to_PEM_cert(damaged))
        with pytest.raises(ConfigError, match=r"south\.crt"):
            keys.read_certificate(path, "south")


def test_the_command_reports_in_one_line(folder, capsys, monkeypatch):
    monkeypatch.setattr("hushtorch.cli.worker.log_to_stderr", lambda: None)
    config = folder / "worker.toml"

    def complaint():
        assert main(["worker", "--config", str(config)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    with socket.create_server(("127.0.0.1", 0)) as taken:
        config.write_text(WORKER.replace(TOP, f'listen = "{taken.getsockname()[1]}"'), "utf-8")
        assert f"{config}: listen: " in complaint() and "Name a free port" in complaint()
    config.write_text(WORKER.replace(TOP, 'listen = "0"\nstate = "rows.csv/state"'), "utf-8")
    assert f"{config}: state: " in complaint() and "Name another" in complaint()
    config.unlink()
    assert f"cannot read {config}: No such file" in complaint()
