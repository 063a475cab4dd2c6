import logging

from recorders import Job
from recorders.backends.log import LogRecorder
from recorders.testing.sample_updates import sample_updates


def export(job, recorder=None, **changes):
    for update in sample_updates(job, **changes):
        (recorder or LogRecorder()).export(update)


def test_the_line_is_on_stderr_when_logging_is_not_set_up(capsys):
    export(Job("llama"), values={"loss": 2.31})
    facts = "step 1, 2.0 s/step, loss 2.31, goodput 66.7% of 3.0 s (most lost: trial 33.3%)"
    lines = f"[recorders] llama: {facts}\n[recorders] llama: completed, {facts}\n"
    assert capsys.readouterr() == ("", lines)


def test_the_line_goes_through_logging_when_that_would_show_it(capsys, caplog):
    with caplog.at_level(logging.INFO, "recorders"):
        export(Job("llama"))
    assert "llama: step 1" in caplog.text
    assert capsys.readouterr() == ("", "")


def test_other_ranks_are_silent_unless_asked_and_never_show_goodput(capsys):
    job = Job("llama", rank=3, leader=False)
    export(job)
    assert capsys.readouterr().err == ""
    export(job, LogRecorder(all_ranks=True))
    printed = capsys.readouterr().err
    assert "llama trainer rank 3: step 1" in printed
    assert "goodput" not in printed


def test_goodput_waits_for_the_earlier_attempts(capsys):
    export(Job("llama"), whole_run=False)
    assert "goodput" not in capsys.readouterr().err


def test_a_stall_is_shown_and_names_stay_text(capsys):
    export(Job("llama"), values={"a\n\x1b[2J": float("nan")}, stalled=True)
    first, _ = capsys.readouterr().err.splitlines()
    assert "STALLED in other" in first
    assert r"a\n\x1b[2J nan" in first
