"""Which hosts a fleet's faults make suspects."""

import random

import pytest

from recorders.analysis.fleet.facts import HostUse, Loss, RunFacts
from recorders.analysis.fleet.suspects import judge_gpus, judge_hosts

DAY = 86400


def fault(day, host, cause="gpu_hardware", **more):
    fields = {"kind": "restart", "gpu": None, "is_incident": True, "is_failure": True, **more}
    return Loss(
        time=day * DAY,
        root_cause=cause,
        host=host,
        seconds=60,
        accelerator_hours=1,
        message=f"{host} failed.",
        **fields,
    )


def run(name, first_day, last_day, hosts, *losses, gpus=()):
    period = {"start": first_day * DAY, "end": last_day * DAY}
    uses = tuple(HostUse(host=h, gpus=tuple(f"{h}-{g}" for g in gpus), **period) for h in hosts)
    empty = {"labels": {}, "weeks": (), "attempts": ()}
    return RunFacts(name=name, outcome="failed", losses=losses, hosts=uses, **period, **empty)


def suspects(*faults, days=60, one_run=False):
    """Sixteen hosts in use throughout, and a run for each fault."""
    hosts = [f"n{number}" for number in range(16)]
    runs = [run("long", 0, days, hosts, *(faults if one_run else ()))]
    if not one_run:
        runs += [run(f"r{n}", 0, f.time / DAY, [f.host], f) for n, f in enumerate(faults)]
    return [machine.host for machine in judge_hosts(runs) if machine.suspect]


def test_faults_in_separate_jobs_make_a_suspect_and_are_its_evidence():
    runs = [run(f"r{day}", day - 1, day, ["a", "b"], fault(day, "a")) for day in (2, 4, 6)]
    suspect, healthy = judge_hosts(runs)
    assert (suspect.host, suspect.suspect, suspect.failures, suspect.hours) == ("a", True, 3, 72)
    assert suspect.evidence[0].startswith("3 separate faults in 3 runs in the last 7 days")
    assert suspect.evidence[1] == "In r6: a failed."
    assert (healthy.host, healthy.suspect, healthy.evidence) == ("b", False, ())


@pytest.mark.parametrize("cause", ["user_code", "preempted", "gpu_out_of_memory", "data"])
def test_bugs_and_preemptions_never_count(cause):
    assert suspects(*(fault(day, "n1", cause) for day in range(50, 60))) == []


def test_a_burst_counts_once():
    assert suspects(*(fault(59 + minute / 1440, "n1") for minute in range(20))) == []


def test_one_job_alone_makes_no_suspect():
    assert suspects(*(fault(day, "n1") for day in range(50, 60)), one_run=True) == []


def test_recent_faults_count_more_than_scattered_ones():
    others = [fault(day, f"n{2 + day % 14}") for day in range(5, 50, 9)]
    assert suspects(*others, fault(56, "n1"), fault(59, "n1")) == ["n1"]
    assert suspects(*others, fault(6, "n1"), fault(59, "n1")) == []


def test_suspicion_expires():
    faults = [fault(day, "n1") for day in range(10, 16)]
    assert suspects(*faults, days=20) == ["n1"]
    assert suspects(*faults, days=50) == []


def test_faults_that_all_hosts_share_accuse_none():
    faults = [fault(54 + day, f"n{host}", "network") for host in range(16) for day in range(5)]
    assert suspects(*faults) == []


def test_slowness_counts_and_names_the_gpu():
    slow = {"kind": "straggler", "gpu": "a-1", "is_incident": False, "is_failure": False}
    runs = [
        run(f"r{day}", day - 1, day, ["a", "b"], fault(day, "a", "unknown", **slow), gpus="01")
        for day in (2, 4, 6)
    ]
    found = [(m.host, m.gpu, m.slow_findings) for m in judge_gpus(runs) if m.suspect]
    assert found == [("a", "a-1", 3)]


def simulated_fleet(seed, hosts=200, days=60):
    """Healthy hosts fail 6.5 times in 1,000 days. A bad one fails about every third day of use.

    Jobs of mixed sizes also die of bugs, of preemption and in ways that leave no evidence, and a
    fault often strikes again as soon as the job is back.
    """
    chance = random.Random(seed)
    names = [f"n{number}" for number in range(hosts)]
    bad_since = {name: chance.uniform(0, days - 20) for name in chance.sample(names, hosts // 50)}
    runs = []
    for day in range(days):
        free = chance.sample(names, hosts * 9 // 10)
        while free:
            size = chance.choice((1, 2, 8, 32))
            held, free = free[:size], free[size:]
            losses = []
            for host in held:
                if chance.random() < (0.35 if bad_since.get(host, days) <= day else 0.0065):
                    at = day + chance.random()
                    cause = chance.choice(("gpu_hardware", "host_lost", "unknown"))
                    losses += [
                        fault(at + n / 200, host, cause) for n in range(chance.randint(1, 3))
                    ]
            for cause, rate in (("user_code", 0.2), ("preempted", 0.1), ("unknown", 0.03)):
                if chance.random() < rate:
                    losses.append(fault(day + chance.random(), held[0], cause))
            runs.append(run(f"r{len(runs)}", day, day + 1, held, *losses))
    return runs, set(bad_since)


@pytest.mark.slow
def test_nine_in_ten_bad_hosts_are_suspects_and_one_in_a_hundred_good_ones_at_most():
    found = missed = accused = cleared = 0
    for seed in range(20):
        runs, bad = simulated_fleet(seed)
        for machine in judge_hosts(runs):
            found += machine.suspect and machine.host in bad
            missed += not machine.suspect and machine.host in bad
            accused += machine.suspect and machine.host not in bad
            cleared += not machine.suspect and machine.host not in bad
    print(f"{found} of {found + missed} bad hosts, {accused} of {accused + cleared} good ones")
    assert found >= 0.9 * (found + missed)
    assert accused <= 0.01 * (accused + cleared)
