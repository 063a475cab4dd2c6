import json
import random

import pytest

from tests.support.jsonl_runs import NASTY, T0, imported, invoke, line, sectioned, steps


def run(name, lines, **fields):
    end = line(lines[-1]["time"] - T0, "END_JOB")
    imported([line(0, "START_JOB", **fields), *lines, end], f"runs/{name}")


def compared(*args):
    return json.loads(invoke("compare", *args, "--json").stdout)


def changes(result):
    return [(c["name"], round(c["a"], 3), round(c["b"], 3)) for c in result["changes"]]


def test_the_largest_change_comes_first_with_goodput_and_metadata_beside_it():
    run("a", sectioned(40, forward=0.2, sync=0.3, loading=0.1), metadata={"x": 1, "git": {"id": 1}})
    run("b", sectioned(60, forward=0.6, sync=0.1, loading=0.2), metadata={"x": 1, "git": {"id": 2}})
    result = compared("runs/a", "runs/b")
    assert changes(result) == [
        ("forward", 0.2, 0.6),
        ("sync", 0.3, 0.1),
        ("data_loading", 0.1, 0.2),
        ("rest of step", 0.1, 0.1),
    ]
    assert result["verdict"] == "slower"
    assert result["step_seconds"] == pytest.approx({"a": 0.6, "b": 0.8}, abs=1e-5)
    assert result["total_seconds"] == pytest.approx({"a": 0.7, "b": 1.0}, abs=1e-5)
    assert result["goodput"] == pytest.approx({"a": 6 / 7, "b": 0.8}, abs=1e-5)
    assert result["metadata"] == [{"name": "git.id", "a": 1, "b": 2}]
    first, second, *_ = invoke("compare", "runs/a", "runs/b").stdout.splitlines()
    assert first == "B's steps are slower: they take 42.9% more time, 1.00 s against 700 ms."
    assert "forward, which went from 200 ms to 600 ms" in second
    assert compared("runs/b", "runs/a")["verdict"] == "faster"


def test_sampling_the_sections_is_no_change():
    run("a", sectioned(200, forward=0.2, backward=0.4))
    run("b", sectioned(200, lambda step: step % 17 == 0, forward=0.2, backward=0.4))
    result = compared("runs/a", "runs/b")
    assert result["verdict"] == "same" and all(a == b for _, a, b in changes(result))


def test_noise_is_no_change():
    chance = random.Random(3)
    for name in "ab":
        run(name, sectioned(30, forward=lambda step: chance.uniform(0.1, 0.9)))
    result = compared("runs/a", "runs/b")
    assert abs(result["total_seconds"]["b"] / result["total_seconds"]["a"] - 1) > 0.01
    assert result["verdict"] == "same"


def test_steps_are_compared_whole_if_only_one_side_has_sections():
    run("a", steps(0, 1, 20))
    run("b", sectioned(20, forward=1.9))
    result = compared("runs/a", "runs/b")
    assert changes(result) == [("step", 1, 2)] and "A recorded no sections" in result["notes"][0]


def test_a_larger_batch_is_pointed_out():
    run("a", steps(0, 1, 20, values={"tokens": 1000}))
    longer = sectioned(20, forward=1.9)
    run("b", [item | {"values": {"tokens": 4000}} if "step" in item else item for item in longer])
    rate = compared("runs/a", "runs/b")["throughput"]["tokens_per_second"]
    assert rate["b"] == pytest.approx(2 * rate["a"])
    assert "Yet B does more tokens a second" in invoke("compare", "runs/a", "runs/b").stdout


def test_steps_of_the_same_length_that_do_less_work_are_pointed_out():
    run("a", steps(0, 1, 20, values={"tokens": 1000}))
    run("b", steps(0, 1, 20, values={"tokens": 500}))
    assert "Yet B does fewer tokens a second" in invoke("compare", "runs/a", "runs/b").stdout
    assert "Yet" not in invoke("compare", "runs/a", "runs/a").stdout


@pytest.mark.parametrize("count", [1, 3])
def test_too_few_steps_give_no_verdict(count):
    run("a", steps(0, 1, 20))
    run("b", sectioned(count, forward=5))
    assert compared("runs/a", "runs/b")["verdict"] == "unknown"
    assert "too few steps" in invoke("compare", "runs/a", "runs/b", "--html", "page.html").stdout


def test_two_attempts_of_one_run_are_compared():
    second = sectioned(20, start=100, first=21, forward=0.4, sync=0.5)
    run("job", [*sectioned(20, forward=0.4, sync=0.1), line(100, "START_JOB"), *second])
    result = compared("runs/job", "--attempts", 1, 2)
    assert changes(result)[0] == ("sync", 0.1, 0.5)
    assert (result["b"]["label"], result["b"]["steps"]) == ("job, attempt 2", 19)
    assert result["goodput"] == pytest.approx({"a": 1, "b": 1}, abs=1e-3)


@pytest.mark.parametrize(
    "args", [["--split", T0 + 25], ["--until-a", T0 + 20, "--since-b", T0 + 30]], ids=str
)
def test_two_windows_of_one_run_are_compared(args):
    run("job", sectioned(100, forward=lambda step: 0.4 if step <= 50 else 0.9))
    assert changes(compared("runs/job", *args))[0] == ("forward", 0.4, 0.9)


def test_users_text_stays_text_in_a_comparison():
    run("a", sectioned(10, **{NASTY: 0.1}), run=NASTY, metadata={NASTY: NASTY})
    run("b", sectioned(10, **{NASTY: 0.5}))
    text = invoke("compare", "runs/a", "runs/b", "--all").stdout
    assert "\x1b" not in text and text.count("[red]\\x1b[2J") == 5


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "Give a second run"),
        (["runs/absent"], "no journal"),
        (["--attempts", 1, 2], "no attempt 2. It has 1 attempt"),
        (["--split", T0 + 999], "no time in that window. It ran from 2026-01-01"),
        (["--split", T0 + 5, "--attempts", 1, 1], "only one of"),
        (["--since-b", "1h", "--until-b", "2h"], "--since-b must be before"),
        (["runs/job", "--json", "--html", "-"], "standard output"),
    ],
)
def test_a_mistake_in_comparing_gets_a_message(args, words):
    run("job", steps(0, 1, 10))
    assert words in invoke("compare", "runs/job", *args, status=2).output
