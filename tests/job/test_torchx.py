"""The TorchX hook, on the real runner."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import recorders
from recorders import ConfigError
from recorders.config.load import load_config
from tests.support import ROOT, python, report
from trainer_hooks.torchx import RunnerEventHandler, instrument

specs = pytest.importorskip("torchx.specs")
overlays = pytest.importorskip("torchx.specs.overlays")


def app(metadata=None, **role):
    one = specs.Role("learner", ".", entrypoint="true", **role)
    return specs.AppDef("ppo", [one], metadata=metadata or {})


def config_of(app, **keys):
    """The config of a worker, after TorchX has substituted its macros."""
    values = specs.macros.Values(img_root="/", app_id="ppo-1", replica_id="0", rank0_env="")
    return load_config(None, keys, values.apply(instrument(app).roles[0]).env)


@pytest.mark.slow
def test_two_roles_on_local_cwd_share_the_metadata_and_differ_in_config():
    example = ROOT / "examples/torchx_app/submit.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line for line in result.stdout.splitlines() if "recorder_type=" in line] == [
        "learner 0 of 1: recorder_type=['log'] interval_seconds=5 stall_after_seconds=60",
        "actor 0 of 2: recorder_type=[] interval_seconds=30 stall_after_seconds=600",
        "actor 1 of 2: recorder_type=[] interval_seconds=30 stall_after_seconds=600",
    ]
    metadata = {"stack": "torchrl", "team": "agents"}
    [run] = Path("runs").glob("torchx-ppo-*")
    entries = list(recorders.read_entries(run))
    assert {(job.role, job.rank, job.leader) for job, _ in entries} == {
        *(("learner", 0, True), ("actor", 0, False), ("actor", 1, False))
    }
    assert all(entry.metadata == metadata for _, entry in entries)
    found = report(run)
    assert (found["metadata"], found["findings"], len(found["attempts"])) == (metadata, [], 1)

    events = list(map(json.loads, Path("runs/torchx-events.jsonl").read_text().splitlines()))
    assert {"dryrun", "schedule", "wait"} <= {event["api"] for event in events}
    assert all(event["app_metadata"] == metadata for event in events)
    assert run.name == f"torchx-{events[-1]['app_id']}"


def test_text_survives_macro_substitution_and_macros_work():
    metadata = {"note": "$$5, 100% 'é' ${HOME}", "layers": [1, 2.5, None]}
    config = config_of(app({**metadata, "recorders": '{"run": "try-${app_id}"}'}))
    assert (config.metadata, config.run) == (metadata, "try-ppo-1")


def test_overlays_set_the_torchx_way_apply_to_the_job_and_then_the_role():
    one = app({"team": "a", "old": "x"})
    overlays.set_overlay(one, "recorders", "config", {"recorder_type": ["otel"], "dir": "job"})
    own = {"dir": "role", "metadata": {overlays.DEL("old"): None}}
    overlays.set_overlay(one.roles[0], "recorders", "config", own)
    config = config_of(one, recorder_type="log")
    assert (config.recorder_type, config.dir) == (("log", "otel"), "role")
    assert config.metadata == {"team": "a"}

    overlays.set_overlay(one.roles[0], "recorders", "config", {overlays.PUT("recorder_type"): []})
    assert config_of(one, recorder_type="log").recorder_type == ()


def test_settings_are_not_metadata_and_reach_no_event():
    from torchx.runner import get_runner

    secret = {"recorders": {"recorder_spec": {"token": "hunter2"}}, "kubernetes": {"a": "hunter2"}}
    one = app({"team": "a", **secret})
    overlays.set_overlay(one, "mast", "Job", {"token": "hunter2"})
    assert config_of(one).metadata == {"team": "a"}
    with RunnerEventHandler("events.jsonl"), get_runner() as runner:
        runner.dryrun(one, "local_cwd", {"log_dir": os.path.abspath("hunter2")})
    runner.dryrun(one, "local_cwd")
    [line] = Path("events.jsonl").read_text().splitlines()
    assert json.loads(line)["app_metadata"] == {"team": "a"}
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (app({"model": object()}), "cannot be written as JSON"),
        (app({"notes": "x" * 200_000}), "RECORDERS_METADATA would take"),
        (app({"recorders": "gcp:gcp"}), r'AppDef.metadata\["recorders"\] must be a mapping'),
        (app(metadata={"team": "a"}, env={"RECORDERS_METADATA": "b=c"}), "would overwrite"),
        (specs.AppDef("ppo", app().roles + app().roles), "different names"),
    ],
)
def test_what_cannot_be_carried_is_refused_before_submitting(bad, message):
    before = [dict(role.env) for role in bad.roles]
    with pytest.raises(ConfigError, match=message):
        instrument(bad)
    assert [role.env for role in bad.roles] == before


def test_an_unwritable_file_does_not_stop_the_runner(caplog):
    from torchx.runner import get_runner

    Path("file").touch()
    with pickle.loads(pickle.dumps(RunnerEventHandler("file/events"))), get_runner() as runner:
        assert all(runner.dryrun(app(), "local_cwd") for _ in range(3))
    assert len([record for record in caplog.records if record.name == "recorders"]) == 1


@pytest.mark.slow
def test_importing_the_hook_does_not_import_torchx():
    result = python("import sys, trainer_hooks.torchx; print('torchx' in sys.modules)")
    assert result.stdout == "False\n"
