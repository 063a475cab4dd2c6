"""`recorders stacks`, and the user's own line in findings."""

import json

import pytest
from click.testing import CliRunner

from recorders import Event
from recorders.cli import main
from tests.support import python
from tests.support.rank_histories import job, write

START = """import ctypes, time
from recorders import Event, measurement
def broken():
    {}
with measurement.initialize(run="r", stall_after_seconds=0.2, abort_after_seconds={}):
    for step in range(30):
        measurement.record(Event.START_STEP, step)
    broken()
"""


def show(*arguments):
    result = CliRunner().invoke(main, arguments, env={"COLUMNS": "500"})
    assert result.exit_code == 0, result.output
    return result.output


def stalled(rank, function):
    stacks = (
        f"Thread 0x{id(rank):x} [MainThread] (most recent call first):\n"
        f'  File "/code/train.py", line 7 in {function}\n'
    )
    return rank.into(10, "sync").wait(400).add(Event.STALL, step=None, phase="sync", stacks=stacks)


def test_ranks_at_the_same_lines_are_grouped_and_the_odd_one_comes_first():
    ranks = job(5)
    for number, rank in enumerate(ranks[:4]):
        stalled(rank, "read\x1b" if number == 2 else "reduce")
    write(ranks, "r")
    text = show("stacks", "r")
    assert text.index("Rank 2 on n1 stalled") < text.index("Ranks 0-1, 3 on n0, n1 stalled")
    assert "Your code: /code/train.py:7 in read\\x1b" in text and "\x1b" not in text
    assert text.count("in reduce") == 2 and "No stacks were saved by rank 4." in text
    (group,) = json.loads(show("stacks", "r", "--rank=3", "--json"))["groups"]
    assert [rank for _, rank in group["ranks"]] == [3]


def test_the_latest_attempt_with_stacks_is_shown_unless_another_is_asked_for():
    first = stalled(job(1)[0], "first")
    second = stalled(job(1, start=1000)[0], "second")
    write([first, second, *job(1, start=2000)], "r")
    assert "Attempt 2 of 3" in show("stacks", "r") and "in second" in show("stacks", "r")
    assert "in first" in show("stacks", "r", "--attempt=1")
    assert "No stacks were saved." in show("stacks", "r", "--attempt=3")
    assert "The run has 3" in CliRunner().invoke(main, ["stacks", "r", "--attempt=4"]).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "abort_seconds"),
    [("{}['a']", 600), ("ctypes.string_at(0)", 600), ("time.sleep(99)", 3)],
)
def test_a_real_failure_shows_the_users_line_and_none_of_our_threads(fault, abort_seconds):
    python(START.format(fault, abort_seconds))
    text = show("stacks", "runs/r")
    assert "Your code: <string>:4 in broken" in text
    assert "_bootstrap" not in text and "recorders-" not in text
    assert "<string>:4 in broken" in " ".join(show("report", "runs/r").split())
