import json
import os
import threading
import time
import traceback
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from recorders import ConfigError, Job, RecordersError, Summary, Update
from recorders.backends.webhook import WebhookRecorder
from recorders.summary import Attempt, Finding
from recorders.testing import RecorderConformance
from tests.support import cli, eventually, python

pytestmark = pytest.mark.usefixtures("own_notes")

SECRET = "T0-hunter2"
LEADER = Job("llama")
HANG = Finding("hang", "h1", "Rank 1 is stuck.", rank=1, host="n1", details={"stacks": "..."})
CRASH = Finding("crash", "c1", "Rank 2 died.")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status in (200, "hang"):
            self.server.posts.append(body)
        if status == "hang":
            self.server.done.wait()
        elif status != "drop":
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *args): ...


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.done = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/services/{SECRET}"
        server.ids = lambda: [post["finding"]["id"] for post in server.posts]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def update(*findings, job=LEADER, run_dir="", attempts=()):
    return Update((), Summary(job.run, findings=findings, attempts=attempts), job, run_dir=run_dir)


@pytest.mark.slow
class TestConformance(RecorderConformance):
    recorder_type = "webhook"

    @pytest.fixture
    def recorder_spec(self, server):
        return {"url": server.url}

    @pytest.fixture
    def flap_backend(self, server):
        def flap():
            server.statuses.append(503)
            return lambda: "crash" in [post["finding"]["kind"] for post in server.posts]

        return flap


def test_a_finding_is_posted_once_while_its_message_changes(server):
    recorder = WebhookRecorder(url=server.url)
    recorder.export(update(HANG))
    recorder.export(update(replace(HANG, message="Still stuck."), CRASH))
    assert server.ids() == ["h1", "c1"]
    assert server.posts[0]["text"] == "llama: hang. Rank 1 is stuck."
    assert server.posts[0]["finding"]["host"] == "n1"
    assert "details" not in server.posts[0]["finding"]


def test_text_cannot_mention_link_or_escape(server):
    message = "<!channel> <http://x|y> & \x1b[2J" + "x" * 100_000
    WebhookRecorder(url=server.url).export(update(replace(CRASH, message=message)))
    [post] = server.posts
    assert r"&lt;!channel&gt; &lt;http://x|y&gt; &amp; \x1b[2J" in post["text"]
    assert len(post["text"]) < 4000
    assert post["mrkdwn"] is False


@pytest.mark.parametrize("status", [500, 429, 404, 302, "drop"])
def test_a_failed_post_is_retried_alone_and_its_error_hides_the_url(server, status):
    recorder = WebhookRecorder(url=server.url)
    server.statuses += [200, status]
    with pytest.raises(RecordersError, match=r"127\.0\.0\.1") as caught:
        recorder.export(update(CRASH, HANG))
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(recorder)
    recorder.export(update(CRASH))
    recorder.export(update(CRASH, HANG))
    assert server.ids() == ["c1", "h1"]


@pytest.mark.slow
def test_a_post_that_may_have_arrived_is_not_repeated(server):
    recorder = WebhookRecorder(url=server.url, timeout_seconds=1)
    server.statuses.append("hang")
    with pytest.raises(RecordersError, match="did not answer"):
        recorder.export(update(HANG))
    recorder.export(update(HANG))
    assert eventually(server.ids) == ["h1"]


def test_one_rejected_message_does_not_hold_up_the_rest(server):
    server.statuses.append(400)
    with pytest.raises(RecordersError, match="400"):
        WebhookRecorder(url=server.url).export(update(HANG, CRASH))
    assert server.ids() == ["h1"]


def test_the_next_process_posts_only_what_did_not_arrive(server, tmp_path):
    both = update(HANG, CRASH, run_dir=str(tmp_path))
    server.statuses += [200, 503]
    with pytest.raises(RecordersError):
        WebhookRecorder(url=server.url).export(both)
    for _ in range(2):
        WebhookRecorder(url=server.url).export(both)
    assert server.ids() == ["c1", "h1"]


@pytest.mark.slow
def test_a_stalled_run_directory_does_not_silence_the_alarm(server, monkeypatch):
    exists = os.path.exists

    def stalled(path):
        return server.done.wait() if "/stalled/" in str(path) else exists(path)

    monkeypatch.setattr(os.path, "exists", stalled)
    WebhookRecorder(url=server.url).export(update(HANG, CRASH, run_dir="stalled"))
    assert server.ids() == ["c1", "h1"]


@pytest.mark.parametrize(("outcome", "posted"), [("killed", ["c2"]), ("failed", [])])
def test_in_object_storage_only_the_last_silent_death_is_new(server, outcome, posted):
    attempts = [Attempt(0, 9, 0, 1, "killed"), Attempt(10, 19, 0, 1, outcome)]
    attempts.append(Attempt(20, 21, 0, 1, "running"))
    findings = [replace(CRASH, time=9), replace(HANG, time=12), replace(CRASH, id="c2", time=19)]
    WebhookRecorder(url=server.url).export(update(*findings, run_dir="s3://b/r", attempts=attempts))
    assert server.ids() == posted


@pytest.mark.slow
@pytest.mark.parametrize("run_dir", [".", "s3://b/r"])
def test_a_hundred_ranks_failing_together_do_not_flood_the_channel(server, run_dir):
    for rank in reversed(range(100)):
        job = Job("llama", rank=rank, leader=rank == 0)
        finding = replace(CRASH, id=str(rank))
        WebhookRecorder(url=server.url).export(update(finding, job=job, run_dir=run_dir))
    assert "0" in server.ids()
    assert len(server.ids()) in range(9, 18)  # The loop may straddle two periods.


@pytest.mark.parametrize(
    "url", ["file:///{}", "host/{}", "http://h/{} x", "http://u:{}@h", "http://h:{}"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="http://") as caught:
        WebhookRecorder(url=url.format(SECRET))
    assert SECRET not in str(caught.value)


@pytest.mark.slow
def test_a_real_job_posts_each_crash_once_across_restarts(server):
    script = """
        import os, sys
        from recorders import Event, measurement

        with measurement.initialize(recorder_type="webhook", run="llama"):
            measurement.record(Event.START_STEP, 1)
            if sys.argv[1] == "raise":
                raise RuntimeError("bad batch")
            if sys.argv[1] == "die":
                os.kill(os.getpid(), 9)
    """
    env = {"RECORDERS_RECORDER_SPEC": f"url={server.url}"}
    results = [python(script, how, env=env) for how in ("raise", "die", "finish", "finish")]
    assert [post["finding"]["kind"] for post in server.posts] == ["crash", "crash"]
    assert "bad batch" in server.posts[0]["text"]
    assert not any(SECRET in result.stderr for result in results)
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert files
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


@pytest.mark.slow
def test_doctor_posts_one_test_message_and_masks_the_url(server):
    result = cli("doctor", "--recorder-type=webhook", f"--recorder-spec=url={server.url}")
    assert result.returncode == 0, result.stdout
    [post] = server.posts
    assert "This is a test" in post["text"]
    assert SECRET not in result.stdout + result.stderr


def test_only_the_chosen_kinds_are_posted(server):
    WebhookRecorder(url=server.url, kinds=("hang",)).export(update(HANG, CRASH))
    assert server.ids() == ["h1"]


def test_a_post_carries_metadata_cause_and_action(server):
    job = Job("llama", metadata={"team": "<!here>", "model": {"size": 7}})
    crash = replace(CRASH, root_cause="gpu_hardware", action="exclude_host")
    WebhookRecorder(url=server.url).export(update(crash, job=job))
    [post] = server.posts
    assert post["metadata"] == {"model.size": "7", "team": "<!here>"}
    assert post["finding"].items() >= {("root_cause", "gpu_hardware"), ("action", "exclude_host")}
    assert post["text"].splitlines()[1:] == [
        "Cause: a hardware fault in an accelerator.",
        "Restart the job without this host, and have the host checked.",
        "model.size=7, team=&lt;!here&gt;",
    ]


def test_a_storm_is_five_posts_and_a_digest_with_the_gravest_first(server, tmp_path):
    hangs = [replace(HANG, id=f"h{n}", time=n) for n in range(100)]
    for _ in range(2):
        WebhookRecorder(url=server.url).export(update(*hangs, CRASH, run_dir=str(tmp_path)))
    assert server.ids() == ["c1", "h99", "h98", "h97", "h96", "h95"]
    assert server.posts[-1]["text"].startswith("llama: 96 more findings (hang: 96).")


def test_a_storm_over_many_exports_is_held_back_and_flushed_at_the_end(server):
    recorder = WebhookRecorder(url=server.url)
    for n in range(30):
        recorder.export(update(replace(HANG, id=f"h{n}")))
    assert len(server.posts) == 6
    recorder.export(replace(update(CRASH), final=True))
    assert (server.ids()[-1], sum(post["count"] for post in server.posts)) == ("c1", 31)


def test_old_findings_are_not_news_unless_ongoing_or_a_death_that_nobody_saw(server):
    now = time.time()
    attempts = [Attempt(0, 100, 0, 1, "killed"), Attempt(now - 5, now, 0, 1, "running")]
    findings = [
        replace(HANG, id="old", time=10, seconds=60),
        replace(HANG, id="ongoing", time=10, ongoing=True),
        replace(CRASH, id="unseen", time=100),
    ]
    WebhookRecorder(url=server.url).export(update(*findings, run_dir=".", attempts=attempts))
    assert sorted(server.ids()) == ["ongoing", "unseen"]


@pytest.mark.parametrize("run_dir", ["read-only", "s3://b/r"])
def test_a_watcher_that_cannot_write_to_the_run_posts_once(server, run_dir):
    Path("read-only").touch()  # Even root can make no directory in a file.
    for _ in range(3):
        WebhookRecorder(url=server.url).export(update(CRASH, run_dir=run_dir))
    assert server.ids() == ["c1"]
