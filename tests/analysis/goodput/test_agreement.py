"""The same events give the same summary by every road."""

import time
from dataclasses import replace

import pytest
from hypothesis import given, settings

import recorders
from recorders import Event, measurement
from recorders.interchange import importer, jsonl
from recorders.runs.run import Run
from tests.analysis.goodput.test_properties import garbage, quick
from tests.analysis.goodput.test_simulated import EVERYTHING
from tests.support import cli, eventually, report
from tests.support.scripted import EPOCH_NS
from tests.support.simulator import History, simulate
from tests.support.timelines import summarize, timeline


@pytest.mark.slow
def test_a_real_measurement_says_what_its_journal_says():
    for first, last in [(1, 30), (21, 50)]:
        with measurement.initialize(run="real", stall_limits={"step": 0.2}) as live:
            with measurement.phase("checkpoint_restore"):
                time.sleep(0.01)
            for step in range(first, last + 1):
                with measurement.phase("data_loading"):
                    time.sleep(0.001)
                measurement.record(Event.START_STEP, step)
                time.sleep(0.3 if step == 40 else 0.002)
                measurement.record(Event.END_STEP, step, tokens=64, loss=1 / step)
            eventually(lambda: live.summary().whole_run)
            if first == 1:
                measurement.record_failure(RuntimeError("lost a node"))
    inside, outside = live.summary(), recorders.summarize(live.run_dir)
    assert (outside.redone_steps, outside.outcome) == (10, "completed")
    assert outside.seconds["stall"] > 0.25
    assert replace(inside, findings=()) == replace(outside, findings=())
    assert [f.id for f in inside.findings] == [f.id for f in outside.findings]


@pytest.mark.slow
def test_rollups_on_disk_replay_and_a_training_process_agree(tmp_path):
    scenario = replace(EVERYTHING, steps=4000, between_failures=5000, world_sizes=(1,))
    history = simulate(scenario, seed=3)
    run_dir = history.write(tmp_path / "run")
    bounded = [timeline(process, bounded=True, size=100) for process in history.processes]
    for since, until in [(None, None), (1234.5, 7000.25)]:
        window = (t and EPOCH_NS / 1e9 + t for t in (since, until))
        on_disk = recorders.summarize(run_dir, *window)
        assert on_disk == summarize(*history.processes, since=since, until=until)
        live = summarize(*bounded, since=since, until=until)
        assert replace(live, findings=()) == replace(on_disk, findings=())


@pytest.mark.slow
@pytest.mark.parametrize("end_step", [True, False])
def test_export_then_import_changes_nothing(tmp_path, end_step):
    history = simulate(replace(EVERYTHING, steps=600, end_step=end_step), seed=5)
    run_dir, copy = history.write(tmp_path / "simulated"), tmp_path / "copy" / "simulated"
    assert cli("export", run_dir, "--output", "events.jsonl").returncode == 0
    assert cli("import", "events.jsonl", "--into", copy).returncode == 0
    assert report(copy) == report(run_dir)


@pytest.mark.slow
@settings(quick, max_examples=60)
@given(garbage())
def test_export_then_import_changes_nothing_for_senseless_events(tmp_path_factory, processes):
    run = Run(History(processes).write(tmp_path_factory.mktemp("run"))).refresh()
    text = "".join(line for p in run.processes for line in jsonl.lines(p.timeline, p.entries()))
    if not any(process.timeline.state.attempts for process in run.processes):
        return
    copy = tmp_path_factory.mktemp("copy")
    for name, data in importer.convert(text.encode(), "run").items():
        (copy / name).write_bytes(data)
    assert recorders.summarize(copy) == run.summary()
