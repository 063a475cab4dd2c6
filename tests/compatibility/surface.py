"""Collects what users can rely on, through public paths, the command line and behaviour only.

At a release, `python -m tests.compatibility.surface` adds the present surface to `surface.json`.
It never removes anything.

The surface is divided into parts, by what each needs installed. A part maps each name to the
forms that it has had: none for a plain name, a value for a constant, and parameters for a
callable. A parameter is written `name`, `name/` if positional-only, `:name` if keyword-only,
`*` or `**`, with `=` at the end if it is optional.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import click
from click.testing import CliRunner

import recorders
from recorders import Event, measurement

ROOT = Path(__file__).resolve().parents[2]
SNAPSHOT = Path(__file__).with_name("surface.json")
RUN = ROOT / "tests/fixtures/journal-v1"
RATES = {
    "samples_per_step": 8,
    "flops_per_step": 1e12,
    "peak_flops": 1e13,
    "price_per_hour": 10,
}
BUILT_INS = {
    "gcp": "recorders.gcp:CloudMonitoringRecorder",
    "otel": "recorders.otel:OtelRecorder",
    "prometheus": "recorders.prometheus:PrometheusRecorder",
    "tensorboard": "recorders.tensorboard:TensorBoardRecorder",
    "mlflow": "recorders.mlflow:MlflowRecorder",
    "wandb": "recorders.wandb:WandbRecorder",
    "log": "recorders.log:LogRecorder",
    "webhook": "recorders.webhook:WebhookRecorder",
    "capture": "recorders.testing.capturing:CapturingRecorder",
}
#: Each part but `core`, and the module that it needs. AXLearn has a stand-in.
OPTIONAL_PARTS = {
    "gcp": "grpc_status",
    "axlearn": "jax",
    "jax": "jax",
    "keras": "keras",
    "lightning": "lightning",
    "monarch": "monarch",
    "pytorch": "torch",
    "torchx": "torchx",
    "transformers": "transformers",
}
_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__iter__", "__next__", "__len__"}
_SPELLINGS = {
    inspect.Parameter.POSITIONAL_ONLY: "{}/",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "{}",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.KEYWORD_ONLY: ":{}",
    inspect.Parameter.VAR_KEYWORD: "**",
}


def _parameters(function, *, method=False):
    parameters = list(inspect.signature(function).parameters.values())
    words = [
        _SPELLINGS[item.kind].format(item.name) + ("" if item.default is item.empty else "=")
        for item in (parameters[1:] if method else parameters)
    ]
    return f"({', '.join(words)})"


def _is_ours(cls):
    try:
        file = Path(inspect.getfile(cls)).resolve()
    except (OSError, TypeError):
        return False
    return any(file.is_relative_to(ROOT / name) for name in ("recorders", "trainer_hooks"))


def _describe_class(path, cls):
    if issubclass(cls, enum.Enum):
        yield path, None
        yield from ((f"{path}.{name}", item.value) for name, item in cls.__members__.items())
        return
    if issubclass(cls, BaseException):
        yield path, None
        for base in (recorders.RecordersError, recorders.ConfigError, ValueError, OSError):
            if issubclass(cls, base):
                yield f"{path} is a {base.__name__}", None
        return
    # Only `initialize` builds a Measurement.
    yield path, None if cls is measurement.Measurement else _parameters(cls)
    if dataclasses.is_dataclass(cls):
        yield from ((f"{path}.{field.name}", None) for field in dataclasses.fields(cls))
    # What a framework's base class defines is the framework's to change.
    foreign = {name for base in cls.__mro__ if not _is_ours(base) for name in vars(base)}
    for name in set(dir(cls)) - foreign:
        if name in _PROTOCOLS:
            yield f"{path}.{name}", None
        elif not name.startswith("_"):
            member = inspect.getattr_static(cls, name)
            if inspect.isfunction(member) and not name.startswith("test_"):
                yield f"{path}.{name}", _parameters(member, method=True)
            elif isinstance(member, classmethod | staticmethod):
                yield f"{path}.{name}", _parameters(getattr(cls, name))
            else:
                yield f"{path}.{name}", None


def _describe(path):
    """Describes `module:name`, as `from module import name` finds it."""
    module, name = path.split(":")
    value = getattr(__import__(module, fromlist=[name]), name)
    if inspect.isclass(value):
        yield from _describe_class(path, value)
    elif callable(value):
        yield path, _parameters(value)
    else:
        yield path, value if isinstance(value, str) else None


def _module(module, *, without=()):
    for name in importlib.import_module(module).__all__:
        if name not in without:
            yield from _describe(f"{module}:{name}")


def _result_types(path, value):
    """Describes each dataclass by the way to it, so that its own name and home are free."""
    if isinstance(value, tuple):
        for item in value:
            yield from _result_types(f"{path}[]", item)
    elif dataclasses.is_dataclass(value):
        yield from _describe_class(path, type(value))
        for field in dataclasses.fields(value):
            yield from _result_types(f"{path}.{field.name}", getattr(value, field.name))


def _attributes(path, value, names):
    for name in names.split():
        found = value
        for step in name.split("."):
            found = getattr(found, step, AttributeError)
        if found is not AttributeError:
            yield f"{path}.{name}", None


def _refusal(**keys):
    """The message with which `initialize` refuses the keys, or an empty one."""
    try:
        measurement.initialize(**keys).shutdown()
    except recorders.ConfigError as error:
        return str(error)
    return ""


def _config():
    with measurement.initialize(run="surface") as running:
        yield from _attributes(
            "initialize()",
            running,
            "job run_dir config.recorder_type config.recorder_spec config.interval_seconds "
            "config.limits.stall_after_seconds config.limits.stall_limits",
        )
    # The released keys and the manual's are the candidates. A key that is None is only looked up.
    keys = {name.split()[-1] for name in released("core") if name.startswith("config key ")}
    for page in (ROOT / "docs").rglob("*.md"):
        for cell in re.findall(r"^\| (`.*?) \|", page.read_text(), re.MULTILINE):
            keys.update(re.findall(r"`([a-z_]+)`", cell))
    assert _refusal(no_such_key=None), "an unknown key must be refused, or this proves nothing"
    for key in keys - {"config"}:
        if not _refusal(**{key: None}):
            yield f"config key {key}", None


def _built_ins():
    for name, path in BUILT_INS.items():
        module = path.partition(":")[0]
        for spelling in (f"{module}:{name}", f"{name}:{name}", name):
            # The unknown option stops `initialize` after the look-up, before anything is sent.
            message = _refusal(recorder_type=spelling, recorder_spec={"no_such_option": 1})
            if "no_such_option" in message or f"[{name}]" in message:
                yield f"recorder_type {spelling}", None
        yield from _describe(path)


def _main_command():
    script = re.search(r'^recorders = "(.+):(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)
    return getattr(importlib.import_module(script[1]), script[2])


def _command(path, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    words = []
    for item in command.get_params(context):
        optional = "" if item.required else "="
        if isinstance(item, click.Argument):
            words.append(f"argument/{optional}")
            if item.nargs < 0:
                words.append("*")
            continue
        if item.required:
            words.append(f":{max(item.opts, key=len)}")
        for flag in (*item.opts, *item.secondary_opts):
            yield f"{path} {flag}", "switch" if item.is_flag else "takes a value"
            for choice in getattr(item.type, "choices", ()):
                yield f"{path} {flag} {choice}", None
    yield path, f"({', '.join(words)})"
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name), context)


def _json_keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _json_keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", None
            yield from _json_keys(f"{path}.{key}", item)


def _reports():
    shutil.copytree(RUN, "several/one")
    rates = [f"--{name.replace('_', '-')}={value}" for name, value in RATES.items()]
    for label, arguments in {
        "RUN": ["several/one"],
        "DIR": ["several"],
        "DIR --group-by": ["several", "--group-by", "team"],
    }.items():
        result = CliRunner().invoke(_main_command(), ["report", *arguments, "--json", *rates])
        assert result.exit_code == 0, result.output
        report = json.loads(result.stdout)
        for run in report.get("runs", ()):
            # Their insides are those of RUN.
            run.update(dict.fromkeys(run))
        yield from _json_keys(f"json of report {label}: ", report)


def _full_update():
    """An update in which every metric has a value."""
    summary = recorders.summarize(RUN, **RATES)
    summary = dataclasses.replace(summary, outcome="running", seconds_since_step=1.0)
    return recorders.Update((), summary, recorders.Job(run="surface", host="node-a"))


def _core():
    from recorders.events import PHASES
    from recorders.metrics import samples

    yield from _built_ins()
    for module in ("", ".measurement", ".events", ".overlays"):
        yield from _module(f"recorders{module}")
    yield from _module("recorders.testing", without={"CloudMonitoringEmulator"})
    yield from _module("trainer_hooks.loop")
    yield from _describe("recorders.metrics:samples")
    yield from _describe("recorders.base:Recorder")
    yield from _describe("recorders.registry:register_recorder")
    for name, (start, end) in PHASES.items():
        yield f"recorders.events:PHASES[{name}]", f"{start.name} {end.name}"
    yield from _config()
    yield from _command("command recorders", _main_command())
    yield from _reports()
    update = _full_update()
    yield from _result_types("summarize()", update.summary)
    for sample in samples(update.summary, update.job):
        names = "labels value path metric.name metric.unit metric.scope metric.meaning"
        yield from _attributes("samples()[]", sample, f"{names} metric.labels")
        yield f"metric {sample.metric.name}", sample.metric.unit
        for label in sample.labels:
            yield f"metric {sample.metric.name} label {label}", None


def _gcp():
    from recorders.gcp import CloudMonitoringRecorder
    from recorders.testing import CloudMonitoringEmulator

    yield from _describe("recorders.testing:CloudMonitoringEmulator")
    with CloudMonitoringEmulator() as emulator:
        recorder = CloudMonitoringRecorder(
            emulator=emulator.address, project="surface", zone="us-central1-a", cluster_name="c"
        )
        recorder.export(_full_update())
        recorder.close()
    for series in emulator.series():
        yield f"metric {series.type}", None
        for label, value in series.labels.items():
            yield f"metric {series.type} label {label}", None
            if label.endswith(("_source", "_type")) and label != "accelerator_type":
                yield f"metric {series.type} label {label}={value}", None
        for label in series.resource:
            yield f"metric {series.type} resource label {label}", None


def _stand_in_for_axlearn():
    for name in ("axlearn", "axlearn.common", "axlearn.common.measurement"):
        sys.modules[name] = types.ModuleType(name)
    theirs = sys.modules["axlearn.common.measurement"]
    theirs.Recorder = type("Recorder", (), {})
    theirs.Event = Event
    theirs.register_recorder = lambda name: lambda cls: cls


def _collect_here(part):
    if part == "axlearn":
        _stand_in_for_axlearn()
    collectors = {"core": _core, "gcp": _gcp}
    found = {}
    for name, form in collectors.get(part, lambda: _module(f"trainer_hooks.{part}"))():
        if found.get(name) is None:
            found[name] = form
    Path("found.json").write_text(json.dumps(found))


def collect(part):
    """Returns each name of the part with its present form, as a new interpreter finds them."""
    source = f"from tests.compatibility import surface; surface._collect_here({part!r})"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RECORDERS_")}
    with tempfile.TemporaryDirectory() as directory:
        environment.update(
            PYTHONPATH=str(ROOT),
            TMPDIR=directory,
            RECORDERS_RING_DIR=directory,
            KERAS_BACKEND="jax",
            JAX_PLATFORMS="cpu",
            HF_HUB_OFFLINE="1",
            NO_GCE_CHECK="true",
            GCE_METADATA_HOST="127.0.0.1:9",
            GCE_METADATA_IP="127.0.0.1:9",
        )
        subprocess.run([sys.executable, "-c", source], cwd=directory, env=environment, check=True)
        return json.loads(Path(directory, "found.json").read_text())


def released(part):
    """Returns each released name of the part, with every form that it was released in."""
    return json.loads(SNAPSHOT.read_text()).get(part, {})


def add_to_snapshot(parts):
    """Adds the parts' present names and forms to the snapshot, which has one name to a line."""
    snapshot = json.loads(SNAPSHOT.read_text())
    for part in parts:
        for name, form in collect(part).items():
            forms = snapshot.setdefault(part, {}).setdefault(name, [])
            if form is not None and form not in forms:
                forms.append(form)
    blocks = []
    for part, names in sorted(snapshot.items()):
        lines = [f"    {json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names)]
        blocks.append(f'  "{part}": {{\n' + ",\n".join(lines) + "\n  }")
    SNAPSHOT.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    add_to_snapshot(sys.argv[1:] or ["core", *OPTIONAL_PARTS])
