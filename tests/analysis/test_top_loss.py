from recorders.analysis.top_loss import top_loss
from recorders.summary import Finding, Incident, Summary


def run(findings=(), incidents=(), outcome="completed", unsaved_seconds=0.0, **seconds):
    return Summary(
        "job",
        outcome=outcome,
        elapsed_seconds=1000,
        seconds=seconds,
        findings=tuple(findings),
        incidents=tuple(incidents),
        unsaved_seconds=unsaved_seconds,
    )


def crash(name, seconds, root_cause="unknown"):
    incident = Incident(
        "restart", 0, 0, 1, "killed", downtime_seconds=seconds, seconds=seconds, finding_id=name
    )
    return Finding("crash", name, name, root_cause=root_cause), incident


def crashes(*pairs):
    return zip(*pairs, strict=True)


def test_crashes_with_one_known_cause_add_up():
    found = crashes(crash("a", 60, "data"), crash("b", 70, "data"), crash("c", 100, "network"))
    loss = top_loss(run(*found, restart=230))
    assert (loss.seconds, [finding.id for finding in loss.findings]) == (130, ["b", "a"])


def test_crashes_of_unknown_cause_do_not_add_up():
    loss = top_loss(run(*crashes(crash("a", 60), crash("b", 70)), restart=130, data_loading=100))
    assert loss.category == "data_loading"


def test_a_finding_that_sums_up_others_comes_before_them():
    findings, incidents = crashes(crash("a", 60, "data"), crash("b", 70, "data"))
    loop = Finding("crash_loop", "loop", "", details={"findings": ["a", "b"]})
    loss = top_loss(run([*findings, loop], incidents, restart=130))
    assert (loss.seconds, loss.findings) == (130, (loop,))


def test_a_hang_that_goes_on_comes_before_a_larger_loss():
    hang = Finding("hang", "hang", "", seconds=5, ongoing=True)
    assert top_loss(run([hang], outcome="running", data_loading=500)).findings == (hang,)


def test_unsaved_work_counts_only_for_the_crash_that_ended_the_run():
    findings, incidents = crashes(crash("early", 60), crash("last", 1))
    dead = top_loss(run(findings, incidents, "killed", unsaved_seconds=200))
    alive = top_loss(run(findings, incidents, "running", unsaved_seconds=200))
    assert (dead.findings[0].id, dead.seconds) == ("last", 201)
    assert (alive.findings[0].id, alive.seconds) == ("early", 60)


def test_an_incident_without_a_finding_can_be_the_largest_loss():
    _, incident = crash("gone", 300)
    assert top_loss(run([], [incident], restart=300)).incidents == (incident,)


def test_small_losses_are_not_worth_a_headline():
    assert top_loss(run(productive=991, other=9)) is None
