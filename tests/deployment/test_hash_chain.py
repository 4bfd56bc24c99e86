"""Every change to a release log must show, and no crash or full disk may look like one."""

import hashlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hushtorch.cli.main import main
from hushtorch.policy import hash_chain
from hushtorch.policy.hash_chain import ChainedLog

RELEASED = Path(__file__).parents[1] / "formats" / "bb06db7" / "north" / "north-state"


def add(log, count=1):
    for _ in range(count):
        log.append(b'{"version":2,"event":"released"}')


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    made = ChainedLog(tmp_path / "releases.jsonl")
    add(made, 5)
    return made


def edit(log, change):
    log.path.write_bytes(b"".join(change(log.path.read_bytes().splitlines(keepends=True))))


def first_problem(log):
    """Later lines must not hide it."""
    before = log.verify().problems
    add(log, 2)
    assert before and log.verify().problems
    return before[0]


def test_the_hashes_are_as_the_manual_says(log):
    previous = "0" * 64
    for number, line in enumerate(log.path.read_bytes().splitlines(), 1):
        own = hashlib.sha256(line.rpartition(b',"hash"')[0]).hexdigest()
        fields = json.loads(line)
        assert (fields["line"], fields["previous"], fields["hash"]) == (number, previous, own)
        previous = own
    assert (log.head().line, log.head().hash) == (5, previous)
    assert not log.verify().problems


def test_any_changed_byte_names_its_line(log):
    whole = log.path.read_bytes()
    for place in range(len(whole)):
        log.path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        line = whole.count(b"\n", 0, place) + 1
        assert re.search(rf"lines? {line}\b", log.verify().problems[0]), place


def test_a_tail_that_is_cut_anywhere_shows(log):
    whole = log.path.read_bytes()
    for size in range(len(whole) - 1):
        log.path.write_bytes(whole[:size])
        assert "5 was removed" in log.verify().problems[0] or size > len(whole) * 4 / 5
        assert "5" in log.verify().problems[0]


@pytest.mark.parametrize("at", range(5))
def test_a_removed_line_is_named(log, at):
    edit(log, lambda lines: lines[:at] + lines[at + 1 :])
    assert f"line {at + 1} was removed" in first_problem(log)


@pytest.mark.parametrize("at", range(4))
def test_swapped_lines_are_named(log, at):
    edit(log, lambda lines: [*lines[:at], lines[at + 1], lines[at], *lines[at + 2 :]])
    assert f"line {at + 1} was removed or moved" in first_problem(log)


@pytest.mark.parametrize("at", range(6))
@pytest.mark.parametrize("line", [None, b"\n", b"note\n", b'{"version":1,"event":"denied"}\n'])
def test_an_inserted_line_is_named(log, at, line):
    edit(log, lambda lines: [*lines[:at], line or lines[max(0, at - 1)], *lines[at:]])
    assert f"line {at + 1 if line or at else 2}" in first_problem(log)


@pytest.mark.parametrize("head", [None, b"", b'{"hash":"x"}'])
def test_losing_the_head_does_not_hide_a_cut(log, head):
    edit(log, lambda lines: lines[:3])
    log.head_file.unlink() if head is None else log.head_file.write_bytes(head)
    assert "after line 3" in first_problem(log)


def test_a_removed_log_shows(log):
    log.path.unlink()
    assert "lines 1 to 5 was removed" in first_problem(log)


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_write_that_stops_at_any_byte_is_not_tampering(log, monkeypatch, earlier):
    """It fails twice in a row. The last sizes write the whole line, and not the head."""
    append_lines = hash_chain.append_lines
    for size in range(len(log.path.read_bytes().splitlines()[0]) + 2):

        def fill_the_disk(file, lines, size=size):
            append_lines(file, lines[:size])
            raise OSError

        log.path.unlink()
        log.head_file.unlink()
        add(log, earlier)
        for _ in range(2):
            with monkeypatch.context() as patch, pytest.raises(OSError):
                patch.setattr(hash_chain, "append_lines", fill_the_disk)
                add(log)
            assert not log.verify().problems, size
        add(log)
        report = log.verify()
        assert not report.problems and report.head.line == report.lines, size


def test_an_append_reads_none_of_the_log(log, monkeypatch):
    monkeypatch.setattr(hash_chain, "_fields", None)
    add(log)
    assert log.head().line == 6


def test_sessions_append_and_verify_at_once(log):
    def work(_):
        add(ChainedLog(log.path), 10)
        return log.verify().problems

    with ThreadPoolExecutor(6) as pool:
        assert not any(pool.map(work, range(12)))
    assert log.verify().lines == log.head().line == 125


def test_the_log_of_a_release_is_covered_from_its_next_line(tmp_path, capsys):
    folder = shutil.copytree(RELEASED, tmp_path / "state")
    log, command = ChainedLog(folder / "releases.jsonl"), ["log", "--state", str(folder)]
    old = log.path.read_bytes()
    count = old.count(b"\n")
    assert main(command) == main([*command, "--verify"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("released, on approval") == old.count(b"released, on approval") > 0
    assert "no hash chain yet" in shown and "damaged" not in shown

    assert main(["approve", "--state", str(folder), "5d2a5b59", "--revoke"]) == 0
    assert log.path.read_bytes().startswith(old)
    assert main([*command, "--verify"]) == 0
    assert f"line {count + 1}, hash {log.head().hash}" in capsys.readouterr().out
    edit(log, lambda lines: [lines[0].replace(b"analyst", b"someone"), *lines[1:]])
    assert main([*command, "--verify"]) == 1
    assert f"lines 1 to {count}, which line {count + 1} covers" in capsys.readouterr().err
