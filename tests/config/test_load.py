import argparse
import dataclasses
import json
import re
import urllib.parse
from pathlib import Path

import numpy as np
import pytest

from recorders import ConfigError
from recorders.config.load import key_types, load_config
from recorders.config.schema import Config
from recorders.job.identity import PLACEMENT_VARIABLES
from recorders.overlays import DELETE, OverlayError, replace
from tests.support import ROOT


def load(config=None, env=None, **keys):
    return load_config(config, keys, env or {})


def test_nothing_given_means_the_defaults():
    assert load() == Config()


def test_later_sources_win():
    order = ["file", "env", "config", "keyword", "overlay", "role"]
    for count, winner in enumerate(order, 1):
        run = {name: {"run": name} if name in order[:count] else {} for name in order}
        Path("c.json").write_text(json.dumps(run["file"]))
        env = {"RECORDERS_CONFIG": "c.json", "RECORDERS_RUN": run["env"].get("run", "")}
        roles = {"trainer": run["role"]}
        config = load(run["config"], env, **run["keyword"], overlay=run["overlay"], roles=roles)
        assert config.run == winner


def test_the_environment_beats_a_file_given_as_an_argument():
    Path("c.toml").write_text('run = "file"\ndir = "kept"')
    config = load(Path("c.toml"), {"RECORDERS_RUN": "env"})
    assert (config.run, config.dir) == ("env", "kept")


def test_none_is_not_a_setting_but_empty_text_selects_no_recorder():
    env = {"RECORDERS_RECORDER_TYPE": "log"}
    assert load(env=env, recorder_type=None).recorder_type == ("log",)
    assert load(env=env, recorder_type="").recorder_type == ()
    assert load(env={"RECORDERS_RECORDER_TYPE": "none"}).recorder_type == ()


def test_every_kind_of_key_comes_from_the_environment():
    texts = {
        "RECORDER_TYPE": " gcp:gcp , log,log, ",
        "RECORDER_SPEC": 'gcp.project = p , otel.headers={"a": "1", "b": "x=y"},tags=a,b',
        "RANK": " 0 ",
        "HANDLE_SIGTERM": "True",
        "SEGMENTS": "no",
        "WINDOW_SECONDS": "60, 3600",
        "STALL_LIMITS": "checkpoint_save=900",
        "PEAK_FLOPS": "9.89e14",
        "RING_EVENTS": "1e3",
        "METADATA": urllib.parse.quote('{"team": "a,b", "size": 7}'),
    }
    config = load(env={f"RECORDERS_{key}": text for key, text in texts.items()})
    assert config.recorder_type == ("gcp:gcp", "log")
    spec = {"gcp.project": "p", "otel.headers": '{"a": "1", "b": "x=y"}', "tags": "a,b"}
    assert config.recorder_spec == spec
    assert (config.rank, config.handle_sigterm, config.segments) == (0, True, False)
    assert (config.window_seconds, config.ring_events) == ((60, 3600), 1000)
    assert config.limits.stall_limits == {"checkpoint_save": 900}
    assert config.rates.peak_flops == 9.89e14
    assert config.metadata == {"team": "a,b", "size": 7}


def test_mappings_merge_by_key():
    env = {
        "RECORDERS_METADATA": '{"team": "a", "model": {"size": 7}}',
        "RECORDERS_RECORDER_SPEC": "gcp.project=p,gcp.zone=old",
    }
    config = load(
        env=env, metadata={"model": {"kind": "moe"}}, recorder_spec={"gcp": {"zone": "z"}}
    )
    assert config.metadata == {"team": "a", "model": {"size": 7, "kind": "moe"}}
    assert config.recorder_spec == {"gcp.project": "p", "gcp.zone": "z"}


TRAINER = dict.fromkeys(
    ["lr", "run_dir", "log_dir", "overlap", "rope", "runs", "log_interval_seconds", "interval"], 1
)


@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_a_trainers_own_keys_are_ignored_but_a_slip_for_ours_is_not(kind):
    assert load(kind(recorder_type="log", run="r", **TRAINER)) == Config(("log",), run="r")
    for slip, meant in [
        ("recorder_specs", "recorder_spec"),
        ("stall_after_secs", "stall_after_seconds"),
        ("stall_after", "stall_after_seconds"),
        ("worldSize", "world_size"),
        ("metdata", "metadata"),
        ("rnu", "run"),
    ]:
        with pytest.raises(ConfigError, match=f"'{slip}'. Did you mean '{meant}'"):
            load(kind(recorder_type="log", **TRAINER, **{slip: 1}))


def test_a_trainer_config_may_have_slots_methods_and_bulky_attributes():
    @dataclasses.dataclass(slots=True)
    class Trainer:
        recorder_type: str = "log"
        vocabulary: str = "x" * 2**21
        dir: Path = Path("out")

        def run(self): ...

    assert load(Trainer()) == Config(("log",), dir="out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": 1, "recorder_type": "log"}, "unknown key 'lr'"),
        ({"intervals": 1}, "Did you mean 'interval_seconds'"),
        ({"config": {"lr": 1, "recorder_typ": "log"}}, "Did you mean 'recorder_type'"),
        ({"config": {"lr": 1}}, "may stand beside recorder_type"),
        ({"config": 3}, "not a config"),
        ({"config": "gcp:gcp"}, "recorder_type=NAME"),
        ({"env": {"RECORDERS_TYPE": "log"}}, "Did you mean RECORDERS_RECORDER_TYPE"),
        ({"env": {"RECORDERS_RANK": "one"}}, "In RECORDERS_RANK: rank must be an integer"),
        ({"env": {"RECORDERS_OVERLAY": "{'a': 1}"}}, "RECORDERS_OVERLAY.*not valid JSON"),
        ({"env": {"RECORDERS_CONFIG": "no.yaml"}}, "RECORDERS_CONFIG.*no.yaml cannot be read"),
        ({"rank": True}, "rank must be an integer"),
        ({"rank": 1.5}, "rank must be an integer"),
        ({"rank": -1}, "0 or more"),
        ({"rank": 10**400}, "rank must be"),
        ({"rank": 4, "world_size": 4}, "world_size is 4"),
        ({"interval_seconds": 0}, "above 0"),
        ({"shutdown_seconds": "inf"}, "finite"),
        ({"stall_after_seconds": float("nan")}, "NaN"),
        ({"stall_limits": {"step": -1}}, r"stall_limits\.step"),
        ({"handle_sigterm": "maybe"}, "true or false"),
        ({"dir": ""}, "dir is empty"),
        ({"recorder_spec": ["project"]}, "not key=value"),
        ({"metadata": {"a": {"b": object()}}}, r"metadata\.a\.b"),
        ({"overlay": {"rnu": "x"}}, "Did you mean 'run'"),
        ({"overlay": {"roles": {}}}, "cannot set `roles`"),
        ({"roles": {"other": {"rank": "x"}}}, r"roles\.other.*rank"),
        ({"roles": {"a": {"role": "b"}}}, "cannot set `role`"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        load(**arguments)


def test_other_variables_with_our_prefix_are_left_alone():
    names = [*PLACEMENT_VARIABLES, "RECORDERS_PORT", "RECORDERS_SERVICE_HOST"]
    assert load(env=dict.fromkeys(names, "1")) == Config()


@pytest.mark.parametrize(
    "name", ["..", ".", "../x", "/etc", "a/b", "a\\b", "a\0", "a\nb", "é" * 128]
)
def test_a_run_name_cannot_leave_dir(name):
    for keys in ({"run": name}, {"overlay": {"run": name}}):
        with pytest.raises(ConfigError, match="run name"):
            load(**keys)


def test_metadata_becomes_json_values():
    given = {"n": np.int64(3), "lr": np.float32(0.5), "path": Path("a"), "shape": (1, 2), 7: None}
    metadata = load(metadata=given).metadata
    assert json.dumps(metadata) == '{"n": 3, "lr": 0.5, "path": "a", "shape": [1, 2], "7": null}'


def test_in_an_overlay_a_list_appends_and_text_replaces():
    def selected(value):
        return load(recorder_type="gcp", overlay={"recorder_type": value}).recorder_type

    assert selected(["log"]) == ("gcp", "log")
    assert selected("log") == selected(replace(["log"])) == ("log",)
    assert selected(DELETE) == selected(None) == ()


def test_an_overlay_converts_deletes_and_checks_types():
    base = {
        "interval_seconds": 5,
        "shutdown_seconds": 1,
        "metadata": {"a": 1, "b": [1]},
        "stall_limits": {"step": 5, "other": 6},
        "recorder_spec": ["port=9000", "gcp.zone=z"],
    }
    overlay = {
        "interval_seconds": "2.5",
        "shutdown_seconds": DELETE,
        "metadata": {"a": DELETE, "b": [2]},
        "stall_limits": {"step": DELETE, "other": "7"},
        "recorder_spec": {"port": 9001, "gcp": {"zone": DELETE}},
    }
    config = load(base, {"RECORDERS_OVERLAY": json.dumps(overlay)})
    assert (config.interval_seconds, config.shutdown_seconds) == (2.5, 10)
    assert (config.metadata, config.recorder_spec) == ({"b": [1, 2]}, {"port": 9001})
    assert config.limits.stall_limits == {"other": 7}
    with pytest.raises(OverlayError, match=r"type str at metadata\.a, .* type int"):
        load(base, overlay={"metadata": {"a": "x"}})


def test_each_role_gets_its_own_config():
    roles = {"learner": {"interval_seconds": 1}, "actor": {"interval_seconds": 2}}
    env = {"RECORDERS_ROLES": json.dumps(roles)}
    learner = load(env=env, role="learner")
    launched = {"ROLE_NAME": "actor", "RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "x"}
    actor = load(env={**env, **launched})
    assert (learner.interval_seconds, actor.interval_seconds) == (1, 2)
    assert learner.role_order == actor.role_order == ("learner", "actor")
    assert load(env=env) == Config()
    assert load(env=env, role="actor", role_order="actor").role_order == ("actor",)


def test_a_lone_side_role_does_not_take_the_lead():
    assert load(role="evaluator", roles={"evaluator": {}}).role_order == ()


def test_options_are_in_no_repr_or_message():
    assert "hunter2" not in repr(load(recorder_spec={"url": "hunter2"}))
    for spec in (["https://host/hunter2?a=b"], '{"url": "hunter2"', "hunter2"):
        with pytest.raises(ConfigError) as caught:
            load(recorder_spec=spec)
        assert "hunter2" not in str(caught.value)


def test_the_docs_list_every_key():
    page = (ROOT / "docs/configuration.md").read_text()
    rows = "".join(re.findall(r"(?m)^\|[^|]+", page))
    assert [key for key in key_types() if f"`{key}`" not in rows] == []


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("stall_after_seconds", "1m", "'1m'"),
        ("handle_sigterm", "maybe", "'maybe'"),
        ("rank", 1.5, "the float 1.5"),
        ("rank", "3 token=abc", "text that does not read as one"),
        ("rank", "sk-0123456789abcdef", "text that does not read as one"),
    ],
)
def test_a_wrong_value_is_named_unless_it_could_be_a_secret(key, value, shown):
    with pytest.raises(ConfigError, match=f"{key} must be .*, but it is {shown}"):
        load_config(None, {key: value}, {})


def test_a_trainers_rank_of_minus_one_leaves_the_rank_to_the_launcher():
    trainer = argparse.Namespace(recorder_type="log", rank=-1, world_size=-1)
    config = load_config(trainer, {}, {})
    assert (config.rank, config.world_size) == (None, None)
    with pytest.raises(ConfigError, match="rank is -1"):
        load_config(None, {"rank": -1}, {})
