from __future__ import annotations

import enum
import subprocess
import sys
import traceback
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Optional

import pytest

from recorders import ConfigError, Recorder, RecordersError
from recorders.config.convert import WrongTypeError
from recorders.config.load import load_config
from recorders.config.recorder_options import UnknownOptionError
from recorders.registry import (
    BUILT_IN,
    MissingExtraError,
    PluginImportError,
    UnknownRecorderError,
    create_recorders,
    importing_sdk,
    register_recorder,
)
from tests.support import cli, python

if TYPE_CHECKING:
    from decimal import Decimal


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


@register_recorder("typed")
class Typed(Recorder):
    def __init__(
        self,
        *,
        text: str = "",
        count: int = 0,
        ratio: float = 0,
        on: bool = False,
        port: Optional[int] = 1,  # noqa: UP045
        label: str | None = None,
        mode: Literal["fast", "slow"] = "fast",
        level: Level = Level.LOW,
        path: Path | None = None,
        sizes: list[int] | None = None,
        pair: tuple[str, float] = ("", 0),
        weights: Mapping[str, float] | None = None,
        either: str | Mapping[str, str] = "",
        unresolved: Decimal | None = None,
        bare=3,
    ):
        self.options = locals()

    def export(self, update): ...


@register_recorder("picky")
class Picky(Recorder):
    def __init__(self, *, token: str, count: int = 0):
        if token.startswith("bad"):
            raise ValueError(f"{token} has expired")
        self.options = locals()

    def export(self, update): ...


def create(recorder_type, spec=None, env=None):
    keys = {"recorder_type": recorder_type, "recorder_spec": spec}
    return create_recorders(load_config(None, keys, env or {}))


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    def write(source):
        name = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(source.replace("NAME", name))
        monkeypatch.syspath_prepend(tmp_path)
        return name

    return write


PLUGIN = """
from recorders import Recorder, register_recorder

@register_recorder("NAME")
class Mine(Recorder):
    def __init__(self, *, path: str = "steps.txt", scale: int = 1):
        self.path, self.scale = path, scale

    def export(self, update):
        if update.final:
            with open(self.path, "w") as file:
                file.write(str(update.summary.last_step * self.scale))
"""


@pytest.mark.parametrize(
    ("option", "given", "expected"),
    [
        ("text", 123, "123"),
        ("count", " 7 ", 7),
        ("ratio", 2, 2.0),
        ("on", "True", True),
        ("on", "0", False),
        ("port", "none", None),
        ("port", "0", 0),
        ("label", "none", "none"),
        ("mode", "SLOW", "slow"),
        ("level", "high", Level.HIGH),
        ("path", "a/b", Path("a/b")),
        ("sizes", "1, 2", [1, 2]),
        ("sizes", '[1, "2"]', [1, 2]),
        ("pair", "a,2", ("a", 2.0)),
        ("weights", '{"a": 1}', {"a": 1.0}),
        ("weights", "a=1, b=2", {"a": 1.0, "b": 2.0}),
        ("weights", {"a": "1"}, {"a": 1.0}),
        ("either", "a=1", "a=1"),
        ("either", {"a": 1}, {"a": "1"}),
        ("unresolved", "1", "1"),
        ("bare", "4", 4),
    ],
)
def test_options_are_converted_by_annotation(option, given, expected):
    assert repr(create("typed", {option: given})["typed"].options[option]) == repr(expected)


@pytest.mark.parametrize("option", ["count", "ratio", "on", "mode", "sizes", "pair", "weights"])
def test_a_wrong_value_that_may_be_a_token_is_not_shown(option):
    spec = {option: "hunter2-0123456789"}
    with pytest.raises(WrongTypeError, match=rf"typed\.{option}") as caught:
        create("typed", spec)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("option", ["count", "ratio", "on", "mode"])
def test_a_short_wrong_word_is_shown(option):
    with pytest.raises(WrongTypeError, match=rf"typed\.{option} must be .*'many'"):
        create("typed", {option: "many"})


def test_a_constructors_error_does_not_show_a_secret():
    spec = {"token": "bad-hunter2"}
    with pytest.raises(ConfigError, match=r"'picky'.*\*\*\* has expired") as caught:
        create("picky", spec)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_options_find_their_recorder():
    made = create("typed,picky", ["token=t", "picky.count=2", "on=yes", "gcp.project=unused"])
    assert (made["picky"].options["token"], made["picky"].options["count"]) == ("t", 2)
    assert (made["typed"].options["on"], made["typed"].options["count"]) == (True, 0)


def test_the_later_source_wins_with_or_without_the_prefix():
    for early, late in (("typed.count", "count"), ("count", "typed.count")):
        made = create("typed", {late: 2}, {"RECORDERS_RECORDER_SPEC": f"{early}=1"})
        assert made["typed"].options["count"] == 2


@pytest.mark.parametrize(
    ("recorder_type", "spec", "kind", "message"),
    [
        ("gpc", None, UnknownRecorderError, "Did you mean 'gcp'.*my.module:name"),
        ("gpc:gcp", None, UnknownRecorderError, "Did you mean 'gcp'"),
        ("log:typed", None, UnknownRecorderError, "known ones are"),
        ("json:mine", None, UnknownRecorderError, "register_recorder"),
        ("log typed", None, UnknownRecorderError, "commas"),
        (".x:y", None, UnknownRecorderError, "Unknown recorder"),
        ("no.such:mine", None, PluginImportError, "PYTHONPATH"),
        ("typed", ["cuont=1"], UnknownOptionError, "Did you mean 'count'"),
        ("typed", ["tpyed.count=1"], UnknownOptionError, "Did you mean 'typed.count'"),
        ("typed", ["count=x"], WrongTypeError, "typed.count must be an integer"),
        ("picky", None, ConfigError, "Add picky.token=VALUE"),
        ("typed,picky", ["count=1"], ConfigError, "Write typed.count or picky.count"),
    ],
)
def test_each_mistake_has_its_own_error_and_fix(recorder_type, spec, kind, message):
    with pytest.raises(ConfigError, match=message) as caught:
        create(recorder_type, spec)
    assert type(caught.value) is kind


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[prometheus\]"'):
        create("prometheus")


@pytest.mark.parametrize("source", ["raise TypeError('old protobuf')", "import absent_sdk", "1 +"])
def test_a_plugin_that_fails_to_import_shows_the_cause(write_module, source):
    with pytest.raises(PluginImportError, match=r"failed to import \(\w+Error: .*Repair"):
        create(f"{write_module(source)}:mine")


def test_an_sdk_that_fails_to_import_names_its_extra():
    with pytest.raises(RecordersError, match=r"TypeError: old.*\[gcp\]"), importing_sdk("gcp"):
        raise TypeError("old")


@pytest.mark.slow
def test_a_broken_sdk_disables_only_its_recorder():
    Path("prometheus_client.py").write_text("raise TypeError('old protobuf')")
    result = python(LOOP, "prometheus,log", env={"RECORDERS_RECORDER_SPEC": "port=0"})
    assert result.returncode == 0, result.stderr
    for part in ("completed, step 4", "TypeError: old protobuf", ".[prometheus]"):
        assert part in result.stderr


def test_the_three_forms(write_module):
    name = write_module(PLUGIN)
    made = create(f"log:log, {name}:{name}, typed")
    assert [type(r).__name__ for r in made.values()] == ["LogRecorder", "Mine", "Typed"]


def test_built_ins_import_no_sdk_and_no_top_level_namesake():
    Path("gcp.py").write_text("raise SystemExit('the wrong gcp')")
    script = """
        import sys
        from recorders.registry import create_recorders
        from recorders.config.load import load_config

        before = set(sys.modules)
        keys = {"recorder_type": sys.argv[1], "recorder_spec": ["webhook.url=http://127.0.0.1:9"]}
        print(*create_recorders(load_config(None, keys, {})))
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """
    result = python(script, ",".join(f"{name}:{name}" for name in BUILT_IN))
    assert result.returncode == 0, result.stderr
    made, imported = (line.split() for line in result.stdout.splitlines())
    assert made == list(BUILT_IN)
    assert set(imported) - sys.stdlib_module_names <= {"recorders"}


def test_a_name_has_one_owner():
    assert register_recorder("typed")(Typed) is Typed
    for name in ("typed", "gcp"):
        with pytest.raises(ConfigError, match="is taken"):
            register_recorder(name)(Picky)
    with pytest.raises(ConfigError, match="cannot be a recorder's name"):
        register_recorder(Picky)
    with pytest.raises(ConfigError, match="subclass"):
        register_recorder("plain")(object)


def test_a_recorder_without_export_is_refused():
    register_recorder("abstract")(type("Abstract", (Recorder,), {}))
    with pytest.raises(ConfigError, match="Give Abstract its export"):
        create("abstract")


LOOP = """
    import sys
    from recorders import Event, measurement

    with measurement.initialize(recorder_type=sys.argv[1], run="loop"):
        for step in range(5):
            measurement.record(Event.START_STEP, step)
            measurement.record(Event.END_STEP, step, loss=1 / (step + 1))
"""


@pytest.mark.slow
def test_one_loop_runs_under_two_recorder_types(write_module):
    name = write_module(PLUGIN)
    logged = python(LOOP, "log")
    assert "loop: completed, step 4" in logged.stderr
    assert not Path("steps.txt").exists()
    written = python(LOOP, f"{name}:{name}")
    assert Path("steps.txt").read_text() == "4"
    assert "completed, step 4" not in written.stderr


PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "acme"
version = "1"

[project.entry-points.recorders]
acme = "acme"
undecorated = "acme.more:Undecorated"
broken = "acme.broken"
"""


@pytest.mark.slow
def test_a_separate_package_adds_recorders_by_entry_point(tmp_path):
    package = tmp_path / "source/acme"
    package.mkdir(parents=True)
    (package.parent / "pyproject.toml").write_text(PYPROJECT)
    (package / "__init__.py").write_text(PLUGIN.replace("NAME", "acme"))
    (package / "more.py").write_text("from acme import Mine\nclass Undecorated(Mine): ...")
    (package / "broken.py").write_text("raise TypeError('old protobuf')")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target=site", "./source"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    env = {"PYTHONPATH": str(tmp_path / "site")}

    spec = {"RECORDERS_RECORDER_SPEC": "acme.scale=10,undecorated.path=more.txt"}
    result = python(LOOP, "acme,undecorated", env=env | spec)
    assert result.returncode == 0, result.stderr
    assert (Path("steps.txt").read_text(), Path("more.txt").read_text()) == ("40", "4")
    assert "PluginImportError" in python(LOOP, "broken", env=env).stderr
    listed = cli("list", env=env | {"COLUMNS": "200"})
    assert listed.returncode == 0
    for part in ("acme", "scale", "old protobuf"):
        assert part in listed.stdout
