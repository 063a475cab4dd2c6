"""A loss that turns non-finite or jumps, and what only looks like it."""

import json
import math
import random
from dataclasses import replace

import pytest

import recorders
from recorders import _encoding
from recorders.analysis.timeline.losses import is_followed
from recorders.analysis.timeline.timeline import Liveness, Timeline
from recorders.events import Event
from recorders.report.lead import find_lead
from tests.compatibility.frames import rewrite_rollups, rollups_of
from tests.support.jsonl_runs import line
from tests.support.timelines import Process, running, summarize

NAN = math.nan


def falling(step):
    return 2 + 8 / step**0.5


def trained(loss, last=1000, first=1, *, process=None, name="loss", every=1):
    """Logs `loss(step)`, and saves a checkpoint after every hundredth step."""
    process = process or Process()
    for step in range(first, last + 1):
        process.step(step, **({} if step % every else {name: loss(step)}))
        if step % 100 == 0:
            process.phase("checkpoint_save", 1)
    return process


def nan_from(bad):
    return lambda step: falling(step) if step < bad else NAN


def divergences(*processes):
    return [found for found in summarize(*processes).findings if found.kind == "divergence"]


def test_a_loss_that_stays_nan_has_its_first_step_and_the_checkpoint_before():
    (found,) = divergences(trained(nan_from(450)).end())
    assert found.message == (
        "The loss turned NaN or infinite at step 450, and stayed so for 9 min 15 s. "
        "The last checkpoint before it is that of step 400."
    )
    assert (found.step, found.details["checkpoint_step"]) == (450, 400)
    assert (found.root_cause, found.action) == ("numerical", "stop")
    assert "Its last finite value was 2.378, at step 449." in found.evidence


def test_a_training_process_reports_its_own_divergence_as_ongoing():
    (found,) = divergences(running(trained(nan_from(450), 470)))
    assert found.ongoing and "has stayed so" in found.message


def test_a_checkpoint_that_no_good_value_follows_is_doubted():
    (found,) = divergences(trained(nan_from(420), every=50).end())
    assert (found.step, found.details["checkpoint_step"]) == (450, 400)
    assert found.evidence[-1].startswith("No good value was logged after that checkpoint")


def test_a_checkpoint_between_a_jump_and_the_nan_that_follows_is_doubted():
    (found,) = divergences(trained(lambda s: 50 if 395 <= s < 410 else nan_from(410)(s)).end())
    assert (found.step, found.details["checkpoint_step"]) == (410, 400)
    assert found.evidence[-1].startswith("No good value was logged after that checkpoint")


def test_a_jump_that_stays_is_a_divergence_but_no_reason_to_stop():
    rng = random.Random(0)
    process = trained(lambda step: (falling(step) if step < 650 else 7) * rng.gauss(1, 0.03))
    (found,) = divergences(process.end())
    assert (found.step, found.details["checkpoint_step"], found.action) == (650, 600, "none")
    assert found.details["after"] == pytest.approx(7, rel=0.05)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_tensor_that_is_read_late_keeps_its_own_step_and_checkpoint(numbered):
    process = trained(falling, every=10**6).end()
    ends = [entry for entry in process.entries if entry.event is Event.END_STEP]
    late = [
        (e.time_ns, 0, e.step if numbered else _encoding.NO_STEP, "loss", nan_from(450)(e.step))
        for e in ends
    ]
    (batch,) = _encoding.encode(process.entries)
    timeline = Timeline(process.header)
    timeline.feed(replace(batch, late=late))
    timeline.observe(Liveness())
    (found,) = divergences(timeline)
    assert (found.step, found.details["checkpoint_step"]) == (450, 400)


def test_a_trainer_that_logs_a_nan_loss_as_zero_is_found_by_its_gradient_norm():
    process = Process().steps(1, 100, loss=2.0, grad_norm=1.0)
    (found,) = divergences(process.steps(101, 200, loss=0.0, grad_norm=NAN).end())
    assert (found.step, found.details["name"]) == (101, "grad_norm")


def test_a_loss_that_only_the_last_stage_logs_is_followed():
    leader = Process(job={"rank": 0, "world_size": 2}).steps(1, 200).end()
    last = Process(job={"rank": 1, "world_size": 2, "leader": False})
    (found,) = divergences(leader, last.steps(1, 99, loss=2.0).steps(100, 200, loss=NAN).end())
    assert found.step == 100


def test_a_restart_from_a_bad_checkpoint_is_the_same_divergence():
    again = trained(nan_from(0), 800, 601, process=Process(700))
    (found,) = divergences(trained(nan_from(450), 600), again.end())
    assert (found.step, found.details["last_step"], found.action) == (450, 800, "stop")


def test_a_restart_from_a_good_checkpoint_needs_no_further_action():
    again = trained(falling, 800, 401, process=Process(700))
    (found,) = divergences(trained(nan_from(450), 600), again.end())
    assert (found.step, found.action, found.ongoing) == (450, "none", False)


def random_walk(rng):
    level = 0.0

    def loss(step):
        nonlocal level
        level += rng.gauss(0, 0.02)
        return level + rng.gauss(0, 0.05)

    return loss


HARMLESS = {
    "a scaler's first steps": lambda rng: lambda step: math.inf if step < 30 else falling(step),
    "skipped steps": lambda rng: lambda step: math.inf if step % 250 in (0, 249) else falling(step),
    "a spike": lambda rng: (
        lambda step: falling(step) + 9 * math.exp((500 - step) / 150) * (step > 500)
    ),
    "a policy loss": random_walk,
    "a noisy value loss": lambda rng: lambda step: rng.expovariate(1) * (1 if step < 500 else 4),
    "a restart of the learning rate": lambda rng: (
        lambda step: (1.2 - step % 600 / (700 if step < 600 else 1400)) * rng.gauss(1, 0.02)
    ),
    "new data that is being learned": lambda rng: (
        lambda step: falling(step) if step < 500 else 3 + 3 / (step - 490) ** 0.2
    ),
    "a noisy loss that grows with the rewards": lambda rng: (
        lambda step: rng.expovariate(1) * (20 / step + step / 50)
    ),
    "a slow rise": lambda rng: lambda step: 1 + step / 200 + rng.gauss(0, 0.02),
    "a tiny loss": lambda rng: lambda step: max(math.exp(-step / 20), 1e-6 if step < 600 else 1e-4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HARMLESS)
def test_a_loss_that_recovers_or_is_noisy_by_nature_is_no_divergence(name):
    for seed in range(3):
        assert divergences(trained(HARMLESS[name](random.Random(seed))).end()) == []


COLLAPSES = {
    "gradual": lambda rng, step: (
        (falling(step) + min(6, max(0, step - 550) / 40)) * rng.gauss(1, 0.02)
    ),
    "from a noisy loss": lambda rng, step: (
        rng.expovariate(10) if step < 550 else 2.3 * rng.gauss(1, 0.01)
    ),
    "from a negative loss": lambda rng, step: (
        rng.gauss(-3, 0.05) if step < 550 else rng.gauss(1e6, 1e5)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COLLAPSES)
def test_a_collapse_that_is_no_plain_jump_has_the_checkpoint_before_it_began(name):
    for seed in range(3):
        rng = random.Random(seed)
        (found,) = divergences(trained(lambda step, rng=rng: COLLAPSES[name](rng, step)).end())
        assert abs(found.step - 550) <= 32 and found.details["checkpoint_step"] == 500
        assert found.root_cause == "numerical" and "after about step" in found.message


def test_a_gradual_collapse_after_a_restart_is_judged_by_where_training_began():
    rng = random.Random(0)
    again = trained(
        lambda step: falling(step) + min(4, max(0, step - 550) / 100) + rng.gauss(0, 0.05),
        first=301,
        process=Process(400),
    )
    (found,) = divergences(trained(falling, 300).end(), again.end())
    assert abs(found.step - 550) <= 32 and found.details["checkpoint_step"] == 500


def test_a_collapse_is_found_although_the_loss_creeps_down_afterwards():
    process = trained(lambda step: falling(step) + 2.9 * (step >= 450))
    assert [(found.step, found.root_cause) for found in divergences(process.end())] == [
        (450, "numerical")
    ]


def test_an_early_jump_of_a_loss_that_is_seldom_logged_has_its_own_step():
    process = trained(lambda step: falling(step) if step < 600 else 9, 2000, every=50)
    assert [found.step for found in divergences(process.end())] == [600]


def jump_at_500(step):
    return 1 if step < 500 else 3


@pytest.mark.parametrize("name", ["g_loss", "loss_D", "train/kl_loss", "value_loss"])
def test_a_loss_that_may_rightly_rise_diverges_only_by_turning_nan(name):
    assert divergences(trained(jump_at_500, name=name).end()) == []
    assert len(divergences(trained(nan_from(500), name=name).end())) == 1


def test_a_loss_that_is_logged_with_rewards_may_rise():
    process = Process().steps(1, 300, loss=1.0, reward=1.0).steps(301, 600, loss=3.0, reward=9.0)
    assert divergences(process.end()) == []


def test_another_stage_or_trial_has_a_loss_of_its_own():
    process = trained(lambda step: 1).record(Event.RESET_STEPS)
    assert divergences(trained(lambda step: 4, process=process).end()) == []


def test_a_jump_that_new_data_could_explain_has_no_cause_and_hides_no_real_loss():
    process = trained(lambda step: falling(step) if step < 500 else 3.6)
    summary = summarize(process.phase("evaluation", 100).end())
    assert [found.root_cause for found in summary.findings] == ["unknown"]
    assert find_lead(summary).category == "evaluation"


def test_a_report_leads_with_the_divergence_and_not_with_the_restart_that_ended_it():
    again = trained(falling, 800, 401, process=Process(700))
    lead = find_lead(summarize(trained(nan_from(450), 600), again.end()))
    assert lead.title == "Divergence" and "Go back" not in lead.action


def test_a_loss_that_is_nan_now_comes_before_a_larger_loss():
    process = trained(nan_from(450), 470, process=Process().phase("training_preparation", 900))
    lead = find_lead(summarize(running(process)))
    assert (lead.label, lead.title) == ("Now", "Divergence")


def test_training_losses_are_told_from_other_values_by_name():
    followed = ["loss", "train/loss", "train_loss_step", "lm loss", "Loss/train", "trainLoss"]
    others = ["val_loss", "eval/loss", "loss_scale", "best_loss", "glossary", "accuracy"]
    assert [name for name in followed + others if is_followed(name)] == followed


@pytest.mark.slow
def test_a_journal_of_the_first_release_gives_the_same_findings(tmp_path):
    events = [line(0, "START_JOB")]
    now = 0
    for step in range(1, 1201):
        size = 1 if step < 300 else 2
        events.append(line(now, "START_STEP", step))
        now += size * (1 if step < 600 else 1.5)
        values = {"tokens": size, "loss": 2 if step < 900 else 8}
        events.append(line(now, "END_STEP", step, values=values))
    run = tmp_path / "run"
    rollups_of([*events, line(now, "END_JOB")], run)
    found = recorders.summarize(run).findings
    assert [(item.kind, item.step) for item in found] == [("slowdown", 600), ("divergence", 900)]

    def as_first_release(rollup):
        state = json.loads(rollup.state)
        del state["revision"], state["saving_step"]
        for attempt in state["attempts"]:
            del attempt["loss_tracks"], attempt["saved_steps"]
        return rollup._replace(state=json.dumps(state).encode())

    for journal in run.glob("*.journal"):
        rewrite_rollups(journal, as_first_release)
    assert recorders.summarize(run).findings == found
