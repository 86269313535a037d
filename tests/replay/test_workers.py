"""Replays in processes of their own."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from gpuyard.cli.progress import Lines
from gpuyard.replay.workers import Task, run_all
from tests.support.command import environment

NEVER_ENDS = """
import os, signal, threading
from gpuyard import cli
from gpuyard.replay.simulation import simulator

# As in a terminal. A shell has the suite ignore SIGINT when it runs that in the background.
signal.signal(signal.SIGINT, signal.default_int_handler)
simulator.replay = lambda *_: (os.write(1, b"running\\n"), threading.Event().wait())
cli.main()
"""


def test_a_worker_that_is_killed_spares_the_others_and_their_warnings_come_back():
    def warns(_):
        logging.getLogger("gpuyard.replay").warning("Mind %s.", "this")
        return os.getpid()

    tasks = [Task("a", 1, lambda _: os.kill(os.getpid(), signal.SIGKILL))]
    killed, *others = run_all([*tasks, Task("b", 1, warns), Task("c", 1, warns)], 2, lambda *_: 0)
    assert "was killed" in str(killed.value)
    assert [each.warnings for each in others] == [["Mind this."]] * 2
    assert len({os.getpid(), *(each.value for each in others)}) == 3


def test_progress_is_counted_across_workers():
    seen = multiprocessing.get_context("fork").Event()

    def task(steps):
        return lambda step: ([step() for _ in range(steps)], seen.wait(30))[1]

    def watch(running, whole):
        if (running, whole) == ({"a": 0.25, "b": 0.5}, 0.25):
            seen.set()

    tasks = [Task("a", 4, task(1)), Task("b", 4, task(2)), Task("c", 4, task(0))]
    assert [each.value for each in run_all(tasks, 2, watch)] == [True] * 3


def test_progress_is_counted_with_one_worker():
    told = []
    task = Task("a", 64, lambda step: [step() for _ in range(64)])
    run_all([task, task], 1, lambda _, whole: told.append(whole))
    assert told == sorted(told) and {0.25, 0.5, 0.75} <= set(told)


def test_a_log_gets_a_line_now_and_then(capsys):
    show = Lines(iter(range(100)).__next__)
    for _ in range(30):
        show({"gpuyard": 0.5, "stack": 0.25}, 0.25)
    assert capsys.readouterr().err.splitlines() == [
        f"gpuyard: 25% done after {seconds} s. Running: 50% of gpuyard, 25% of stack"
        for seconds in (5, 25)
    ]


@pytest.mark.parametrize(
    ("send", "number", "code"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -signal.SIGKILL)],
    ids=["Ctrl-C", "kill"],
)
def test_workers_end_with_the_command(tmp_path, send, number, code):
    flags = "--vary=nodes=8,9", "--workers=2", f"--out={tmp_path}"
    process = subprocess.Popen(
        [sys.executable, "-c", NEVER_ENDS, "replay", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=environment(),
        start_new_session=True,
        text=True,
    )
    try:
        assert [process.stdout.readline() for _ in range(2)] == ["running\n"] * 2
        send(process.pid, number)
        _, errors = process.communicate(timeout=30)  # The pipes close when all have ended.
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == code and "Traceback" not in errors
    assert [each.name for each in tmp_path.iterdir()] == ["example"]
