"""Signals and closed streams end a command at once, with no traceback and nothing left behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's signals and devices")


def heed_signals():
    """Tests that run in the background, or under nohup, would hand on their ignoring of these."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def start(pytestconfig):
    """Starts casctl after a line of shell, which may close or redirect its streams."""
    root = pytestconfig.rootpath
    started = []

    def start(shell, *words):
        command = ["sh", "-c", f'{shell}; exec "$@"', "sh", sys.executable, "-m", "casctl", *map(str, words)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"PYTHONPATH": f"{root}:{root / 'cli'}"}
        started.append(subprocess.Popen(command, env=environment, preexec_fn=heed_signals, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for(find, process):
    while not (found := find()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_does_not_wait_for_sentencepiece(start, corpus, tmp_path, number):
    splits = ["--train", corpus["train"][1], "--valid", corpus["valid"][1]]
    process = start(":", "preprocess", "lm", *splits, "--unit", "subword", "--out", tmp_path / "data")

    def learners():
        return [child for child in psutil.Process(process.pid).children() if "answer_call" in str(child.cmdline())]

    [learner] = wait_for(learners, process)
    learner.suspend()  # so that it would never finish
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING, process)  # it waits for the answer
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + number and b"Traceback" not in errors
    assert not list(tmp_path.iterdir())
    assert not learner.is_running() or learner.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("shell", "status"), [(":", 129), ("trap '' HUP", 143)], ids=["plain", "nohup"])
def test_a_hangup_removes_partial_output_unless_it_is_ignored(start, raw_run, tmp_path, shell, status):
    process = start(shell, "translate", raw_run, "-o", tmp_path / "out")
    wait_for(lambda: list(tmp_path.iterdir()), process)
    process.send_signal(signal.SIGHUP)
    if status == 143:
        process.terminate()
    assert (process.wait(timeout=60), process.stderr.read()) == (status, b"")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shell", "words", "status", "message"),
    [
        ("exec >&-", ["user-dir"], 1, b"is closed"),
        ("exec >&-", ["archs"], 1, b"is closed"),
        ("exec >/dev/full", ["user-dir"], 1, b"Free some space"),
        ("exec <&-", ["preprocess", "cfl", "-", "--out", "data"], 1, b"cannot be read"),
        ("exec <&- 2>&-", ["user-dir"], 0, b""),
    ],
)
def test_a_closed_stream_fails_only_a_command_that_needs_it(start, tmp_path, shell, words, status, message):
    process = start(f"cd '{tmp_path}'; {shell}", *words)
    _, errors = process.communicate()
    assert process.returncode == status and message in errors and len(errors.splitlines()) == status


def test_a_signal_that_a_library_turns_into_an_error_still_ends_quietly(casctl, monkeypatch):
    def importing(**options):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError from error

    monkeypatch.setattr("casctl.app.app", importing)
    assert casctl("archs", status=143).err == ""
