import pytest

from recorders.analysis.step_profile import step_profile
from recorders.runs.run import Run
from tests.support.jsonl_runs import T0, imported, line, sectioned


def profile_of(lines, *window):
    imported(lines)
    return step_profile(Run("runs/job").refresh().leader_ledger, *window)


def near(**seconds):
    return pytest.approx({k.replace("_", " "): v for k, v in seconds.items()}, abs=0.005)


def test_sections_timed_on_all_early_steps_and_few_later_ones_describe_the_whole_run():
    def forward(step):
        return 0.9 if step <= 100 else 0.2

    profile = profile_of(sectioned(2000, lambda s: s <= 100 or s % 17 == 0, forward=forward))
    assert profile.sections == near(forward=0.235, rest_of_step=0.1)
    assert (profile.steps, profile.timed_steps) == (1999, 211)


@pytest.mark.parametrize("name", ["logging", "sync"])
def test_a_section_that_runs_in_every_fourth_step_is_spread_over_all(name):
    profile = profile_of(sectioned(101, forward=0.2, **{name: lambda step: 0.4 * (step % 4 == 0)}))
    assert profile.sections == near(forward=0.2, rest_of_step=0.1, **{name: 0.1})


def test_a_users_own_section_does_not_make_a_step_count_as_timed():
    lines = sectioned(171, forward=0.5, logging=0.2)
    lines = [
        item
        for index, item in enumerate(lines)
        if item.get("name") != "forward" or index // 6 % 17 == 0
    ]
    assert profile_of(lines).sections == near(forward=0.5, logging=0.2, rest_of_step=0.1)


def test_the_first_step_and_a_stalled_step_are_left_out():
    profile = profile_of(sectioned(60, forward=lambda step: 900 if step in (1, 30) else 0.4))
    assert profile.steps == 58 and profile.sections == near(forward=0.4, rest_of_step=0.1)


def test_time_before_the_first_step_is_no_part_of_a_step():
    profile = profile_of([line(0, "START_JOB"), *sectioned(20, start=50, loading=0.3, forward=1)])
    assert profile.phases == pytest.approx({"data_loading": 0.3}, abs=1e-5)
    assert profile.total_seconds == pytest.approx(1.4, abs=1e-5)


def test_sections_outside_the_step_are_flagged():
    lines = []
    for step in range(10):
        lines += sectioned(1, start=step, first=step)
        lines += [
            line(step + 0.2, "START_SECTION", name="x"),
            line(step + 0.9, "END_SECTION", name="x"),
        ]
    assert profile_of(lines).sections_overlap


def test_a_window_without_steps_has_no_profile():
    assert profile_of(sectioned(10, forward=0.9), T0 + 50, T0 + 60) is None
