import psutil
import pytest
from parties import is_running, wait_for

from hushtorch.deployment import on_request
from hushtorch.deployment.on_request import RequestHook


def run(command, folder, seconds=60, request=b"{}"):
    """Returns once the hook's process is reaped."""
    before = {*psutil.Process().children()}
    RequestHook(command, folder, seconds).start("aa", request)
    wait_for(lambda: {*psutil.Process().children()} <= before)


def test_the_program_gets_its_arguments_as_they_are(tmp_path, capfd):
    run(["touch", "--", "$HOME; x"], tmp_path, request=b" " * 1_000_000)
    assert [path.name for path in tmp_path.iterdir()] == ["$HOME; x"]
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("command", "logged"),
    [
        (["./absent"], "could not start './absent': No such file"),
        (["sh", "-c", r"printf 'no\nmail'; exit 3"], r"ended with status 3: no\nmail"),
    ],
)
def test_a_failure_is_logged(tmp_path, capfd, command, logged):
    run(command, tmp_path)
    assert f"for request aa, on_request {logged}" in capfd.readouterr().err


def test_a_slow_program_is_stopped_with_its_children(tmp_path, capfd):
    run(["sh", "-c", "sleep 600 & echo $! > pid; wait"], tmp_path, seconds=1)
    assert "was stopped after 1 s" in capfd.readouterr().err
    child = int((tmp_path / "pid").read_text())
    wait_for(lambda: not is_running(child) or psutil.Process(child).status() == "zombie")


def test_a_hook_that_cannot_run_raises_nothing(tmp_path, monkeypatch):
    failures = []
    monkeypatch.setattr(on_request, "_log_failure", lambda request, why: failures.append(why))
    monkeypatch.setattr(on_request, "_MOST_RUNNING", 1)
    hook = RequestHook(["nul\0"], tmp_path)
    hook.start("aa", b"{}")
    hook.start("bb", b"{}")
    monkeypatch.setattr(on_request, "_MOST_RUNNING", 0)
    RequestHook(["true"], tmp_path).start("cc", b"{}")
    assert [each[:11] for each in failures] == ["could not s", "could not s", "was not run"]
