"""What is kept of a command's output, and of its cgroup's count of kills."""

import pytest

from recorders.config.masking import known_secrets, mask_secrets
from recorders.runs.stderr_relay import Chunk
from recorders.runs.stderr_text import saved_text
from recorders.runs.supervisor import RecentOomKills
from recorders.samplers.cgroup import Cgroups


@pytest.mark.parametrize(
    "line",
    [
        "postgres://me:SECRETSECRET@db/runs",
        "GET https://bucket.example/a?X-Amz-Signature=SECRETSECRET failed",
        "Max retries exceeded with url: /a?sig=SECRETSECRET (Caused by",
        "https://hooks.slack.com/services/T0/B0/SECRETSECRET",
        "{'Authorization': 'Basic SECRETSECRET'}",
        "WANDB_API_KEY=SECRETSECRET",
        '{"password": "SECRETSECRET"}',
        "Invalid credentials hf_SECRETSECRETSECRET",
        "AKIASECRETSECRETSECR",
        "postgres://me:p@SECRETSECRET@db/runs",
        "Command '['python', 'train.py', '--hub_token', 'SECRETSECRET']' returned",
        "+ python train.py --password SECRETSECRET",
        "+ wandb login --relogin SECRETSECRETSECRET",
        "-----BEGIN RSA PRIVATE KEY-----\nSECRETSECRET\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_what_looks_like_a_secret_is_masked(line):
    masked = mask_secrets(line, [])
    assert "SECRETSECRET" not in masked and "***" in masked


@pytest.mark.parametrize(
    "line",
    [
        "KeyError: 'label'",
        "hf_raise_for_status(response)",
        "tokenizer=llama max_tokens=4096 pad_token=None",
        "See https://pytorch.org/docs/stable/elastic/errors.html",
        "NoCredentialsError: Unable to locate credentials",
    ],
)
def test_ordinary_errors_are_not_masked(line):
    assert mask_secrets(line, []) == line


def test_only_names_that_suggest_a_secret_give_one():
    environ = {"HF_TOKEN": "value-1", "TOKENIZER": "value-2", "KEY_FILE": "value-3", "PWD": "/work"}
    command = ["train", "--api-key=value-4", "--data", "value-5", "--input_key", "messages"]
    assert sorted(known_secrets(command, environ)) == ["value-1", "value-4"]


def test_a_secret_is_masked_across_two_reads_and_across_the_cut():
    chunks = [Chunk(1, b"top-se"), Chunk(2, b"cret" + b"x" * 8188)]
    assert saved_text(chunks, ["top-secret"], 0)[0] == "***" + "x" * 8188


def test_a_progress_bar_takes_one_line_and_old_lines_are_counted():
    chunks = [Chunk(1, b"old\r\n"), Chunk(5, b"\r 1%" * 5000 + b"\r 2%\nnew\n")]
    assert saved_text(chunks, [], 3) == ("old\n 2%\nnew\n", 1)


def test_only_the_oom_kills_of_the_last_minute_count(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "proc/self/mountinfo").write_text("1 1 0:1 / /group rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "group").mkdir()
    kills = RecentOomKills(Cgroups(str(tmp_path)))
    counts = []
    for seconds, total in [(0, 7), (5, 8), (10, 8), (100, 8), (105, 10)]:
        (tmp_path / "group/memory.events").write_text(f"oom 0\noom_kill {total}\n")
        counts.append(kills.count(seconds))
    assert counts == [0, 1, 1, 0, 2]
