"""Selecting and configuring samplers, and the conformance of the built-in ones."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from recorders import ConfigError, Job, Reading, Sampler, register_sampler
from recorders.cli import doctor, list_
from recorders.config.load import load_config
from recorders.samplers.registry import SAMPLERS, create_samplers
from recorders.testing import SamplerConformance


@register_sampler("fans")
class Fans(Sampler):
    """Reads fans.

    Args:
        rpm: Their speed.
    """

    per_host = True

    def __init__(self, rpm: float = 4200):
        self.rpm = rpm

    def sample(self):
        yield Reading("fan_rpm", self.rpm, device="fan0")


def create(config=None, local_rank=0, environ=None, **keys):
    return create_samplers(
        load_config(config, keys, environ or {}), Job("r", local_rank=local_rank)
    )


class TestHost(SamplerConformance):
    sampler_type = "host"


class TestFans(SamplerConformance):
    sampler_type = "fans"
    sampler_spec = ("rpm=10",)


@pytest.mark.parametrize(
    ("has_driver", "has_extra", "expected"),
    [(True, True, ["host", "nvidia"]), (True, False, ["host"]), (False, True, ["host"])],
)
def test_nvidia_is_a_default_only_where_it_can_load(monkeypatch, has_driver, has_extra, expected):
    monkeypatch.setattr(os.path, "exists", lambda path: has_driver)
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace() if has_extra else None)
    assert list(create()) == expected


def test_none_selects_no_sampler():
    assert create(environ={"RECORDERS_SAMPLER_TYPE": "none"}) == {}


@pytest.mark.parametrize("spec", ["rpm=7", "fans.rpm=7", {"fans": {"rpm": 7}}])
def test_options_take_the_forms_of_a_recorders(spec):
    assert create(sampler_type=f"host:host,{__name__}:fans", sampler_spec=spec)["fans"].rpm == 7


def test_a_per_host_sampler_runs_on_local_rank_zero_only():
    assert list(create(sampler_type="host,fans", local_rank=1)) == ["host"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sampler_type": "hots"}, "Unknown sampler 'hots'. Did you mean.*host.*register_sampler"),
        ({"sampler_type": "no.module:x"}, "of the sampler 'no.module:x' failed to import"),
        ({"sampler_spec": "disk=/x"}, "Unknown option 'disk' in sampler_spec"),
        ({"sampler_type": "fans", "sampler_spec": "rpm=fast"}, "fans.rpm"),
        ({"sample_seconds": 0}, "sample_seconds"),
    ],
)
def test_a_mistake_is_named_on_every_rank(keys, message):
    with pytest.raises(ConfigError, match=message):
        create(local_rank=1, **keys)


@pytest.mark.parametrize("wrap", [dict, SimpleNamespace])
@pytest.mark.parametrize("key", ["sampler_type", "sample_type", "sample_seconds"])
def test_a_trainers_own_key_of_that_name_is_left_alone(wrap, key):
    config = wrap(**{"recorder_type": "log", "batch_size": 8, key: "random"})
    assert "host" in create(config)


def test_an_entry_point_offers_a_sampler(monkeypatch):
    Path("offered_sampler.py").write_text(
        "import recorders\nclass Offered(recorders.Sampler):\n    def sample(self): return []\n"
    )
    Path("offered-1.dist-info").mkdir()
    Path("offered-1.dist-info/METADATA").write_text("Name: offered\nVersion: 1\n")
    Path("offered-1.dist-info/entry_points.txt").write_text(
        "[recorders.samplers]\noffered = offered_sampler:Offered\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    assert "offered" in SAMPLERS.names()
    assert type(create(sampler_type="offered")["offered"]).__name__ == "Offered"


def test_list_shows_a_sampler_and_its_options():
    output = CliRunner().invoke(list_.command, [f"{__name__}:fans", "host:host"]).output
    assert "Reads fans." in output
    assert "Their speed." in output
    assert "sampler_type=NAME" in output


@pytest.mark.parametrize(
    ("rpm", "status", "line"),
    [("5", 0, "sampler fans: read fan_rpm"), ("1e99", 1, "fan_rpm is not a finite number")],
)
def test_doctor_tries_each_sampler(rpm, status, line):
    environ = {"RECORDERS_SAMPLER_TYPE": "fans", "RECORDERS_SAMPLER_SPEC": f"rpm={rpm}"}
    result = CliRunner().invoke(doctor.command, [], env=environ)
    assert result.exit_code == status
    assert line in result.output
