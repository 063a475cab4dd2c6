from pathlib import Path

import pytest

from recorders import ConfigError
from recorders.config.load import load_config
from recorders.config.schema import Config

EXPECTED = Config(
    recorder_type=("gcp:gcp", "log"),
    recorder_spec={"gcp.project": "p"},
    run="1.10",
    metadata={"team": "café", "lr": 0.5},
    rank=1,
    handle_sigterm=True,
)
FILES = {
    "clean.toml": """
recorder_type = "gcp:gcp,log"
run = 1.10
rank = 1
handle_sigterm = true
recorder_spec.gcp.project = "p"
metadata = {team = "café", lr = 0.5}
""",
    "quoted.TOML": """
recorder_type = " gcp:gcp , log "
run = "1.10"
rank = "1"
handle_sigterm = "True"
recorder_spec = ["gcp.project = p"]
metadata = {team = "café", lr = 0.5}
""",
    "trainer.yaml": """
model: !trainer.Model {layers: 2}
shape: !!python/tuple [1, 2]
common: &common {team: other, lr: 0.5}
recorder_type: [gcp:gcp, log]
run: 1.10
rank: 01
handle_sigterm: yes
interval_seconds:
recorder_spec:
  - gcp.project: p
metadata: {<<: *common, team: café}
""",
    "quoted.json": """
{"recorder_type": ["gcp:gcp, log"], "run": 1.10, "rank": "1", "handle_sigterm": "TRUE",
 "recorder_spec": {"gcp": {"project": "p"}}, "metadata": {"team": "café", "lr": 0.5}}
""",
}


def load(name, data):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(name, {}, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, newline, encoding):
    assert load(name, FILES[name].replace("\n", newline).encode(encoding)) == EXPECTED


@pytest.mark.parametrize("run", ["007", "no", "12:30", "2026-01-01", "1e3", "0x1f", "42"])
def test_yaml_keeps_a_name_as_it_was_written(run):
    assert load("c.yml", f"run: {run}").run == run


def test_markers_work_from_yaml():
    text = """
recorder_type: [gcp]
metadata: {a: 1}
overlay:
  recorder_type: {$replace: [log]}
  metadata: {a: $delete}
"""
    assert load("c.yaml", text) == Config(("log",))


def laughs(template):
    lines = [f"a{n}: &a{n} " + template % ", ".join([f"*a{n - 1}"] * 10) for n in range(1, 30)]
    return "\n".join(["recorder_type: log", "a0: &a0 {k: ha}", *lines])


BAD = [
    ("c.yaml", laughs("[%s]"), "1 MiB"),
    ("c.yaml", laughs("{<<: [%s]}"), "1 MiB"),
    ("c.yaml", "metadata: &a {b: *a}", "contains itself"),
    ("c.yaml", "metadata: " + "[" * 100_000, "64 deep"),
    ("c.json", "[" * 100_000, "64 deep"),
    ("c.json", '{"metadata":' * 65 + "1" + "}" * 65, "64 deep"),
    ("c.toml", "a = " + "[" * 100_000, "64 deep"),
    ("c.toml", "a." * 100_000 + "a = 1", "64 deep"),
    ("c.toml", "#" * (2**20 + 1), "1 MiB"),
    ("c.yaml", "run: a\nrun: b", "'run' twice"),
    ("c.json", '{"run": "a", "run": "b"}', "'run' twice"),
    ("c.toml", "handle_sigterm = True", "handle_sigterm.*lower case"),
    ("c.toml", "run = \u201cx\u201d", "Line 1 has a curly quote"),
    ("c.toml", 'run =\u00a0"x"', "no-break"),
    ("c.yaml", "```yaml\nrun: a\n```", "Markdown fence"),
    ("c.yaml", "metadata:\n\tteam: a", "line 2 near the key 'team'"),
    ("c.yaml", "run: a\n---\nrun: b", "several YAML documents"),
    ("c.yaml", "run: \0", "control character"),
    ("c.yaml", "run: !!python/name:os.getcwd", "run must be text"),
    ("c.yaml", "- a", "keys and their values"),
    ("c.yaml", "rank: many", "In c.yaml: rank must be an integer"),
    ("c.yaml", "\nrun: café".encode("cp1252"), "not UTF-8 at line 2"),
    ("c.ini", "", "must end in"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD, ids=[f"{b[0]} {b[2]}" for b in BAD])
def test_a_bad_file_is_refused_with_its_cause(name, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(name, text)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.yaml", "url: a: hunter2"), ("c.toml", "url = hunter2"), ("c.json", '{"url": hunter2}')],
)
def test_a_syntax_error_does_not_quote_the_line(name, text):
    with pytest.raises(ConfigError, match="line 1") as caught:
        load(name, text)
    assert "hunter2" not in str(caught.value)
