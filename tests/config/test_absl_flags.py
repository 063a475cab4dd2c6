import pytest
from absl import flags

from recorders import ConfigError
from recorders.config.absl_flags import define_flags
from recorders.config.load import load_config
from recorders.config.schema import Config
from tests.support import python


@pytest.fixture
def values():
    values = flags.FlagValues()
    define_flags(values)
    return values


def test_defining_twice_is_harmless_and_the_users_flags_still_work(values):
    flags.DEFINE_string("log_dir", None, "The user's.", flag_values=values)
    define_flags(values)
    specs = ["--recorder_spec=project=p", "--recorder_spec", "otel.headers=a=1,b=2"]
    values(["train", "--recorder_type=gcp:gcp,otel", "--log_dir=logs", *specs])
    spec = {"project": "p", "otel.headers": "a=1,b=2"}
    assert load_config(values, {}, {}) == Config(("gcp:gcp", "otel"), spec)
    assert values.log_dir == "logs"


def test_unparsed_flags_give_defaults_and_a_warning(values, caplog):
    assert load_config(values, {}, {}) == Config()
    assert "not parsed" in caplog.text


def test_a_default_loses_to_the_environment_and_a_given_flag_wins(values):
    flags.DEFINE_string("run", "default", "The user's, named like a key.", flag_values=values)
    values(["train"])
    assert load_config(values, {}, {}).run == "default"
    assert load_config(values, {}, {"RECORDERS_RUN": "env"}).run == "env"
    values(["train", "--run=given"])
    assert load_config(values, {}, {"RECORDERS_RUN": "env"}).run == "given"


def test_flags_that_were_never_defined_are_an_error():
    with pytest.raises(ConfigError, match="define_flags"):
        load_config(flags.FlagValues(), {}, {})


@pytest.mark.slow
def test_an_absl_program_from_import_to_export():
    script = """
        from absl import app, flags
        from recorders import Event, measurement

        assert "recorder_type" not in flags.FLAGS
        measurement.define_flags()

        def main(argv):
            with measurement.initialize(flags.FLAGS, run="flagged"):
                measurement.record(Event.START_STEP, 7)

        app.run(main)
    """
    result = python(script, "--recorder_type=log", "--recorder_spec=all_ranks=true")
    assert result.returncode == 0, result.stderr
    assert "flagged: completed, step 7" in result.stderr


def test_a_rank_flag_of_minus_one_leaves_the_rank_to_the_launcher():
    values = flags.FlagValues()
    define_flags(values)
    flags.DEFINE_integer("rank", -1, "", flag_values=values)
    flags.DEFINE_integer("world_size", 1, "", flag_values=values)
    values(["train.py", "--world_size=-1"])
    config = load_config(values, {}, {})
    assert (config.rank, config.world_size) == (None, None)
