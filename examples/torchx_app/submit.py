"""Runs two roles on this machine with TorchX: `python submit.py`, then `recorders report runs`."""

import sys
from pathlib import Path

from torchx.runner import get_runner
from torchx.specs import AppDef, AppState, Role

from trainer_hooks.torchx import RunnerEventHandler, instrument


def role(name, replicas, overlay):
    return Role(
        name=name,
        image=".",
        entrypoint=sys.executable,
        args=[str(Path(__file__).absolute().with_name("work.py"))],
        num_replicas=replicas,
        metadata={"recorders": overlay},
    )


app = AppDef(
    name="ppo",
    roles=[
        role("learner", 1, {"recorder_type": "log", "interval_seconds": 5}),
        role("actor", 2, {"stall_after_seconds": 600}),
    ],
    metadata={"stack": "torchrl", "team": "agents", "recorders": {"interval_seconds": 30}},
)

with RunnerEventHandler("runs/torchx-events.jsonl"), get_runner() as runner:
    handle = runner.run(instrument(app), "local_cwd")
    status = runner.wait(handle, wait_interval=0.2)
    for each in app.roles:
        for replica in range(each.num_replicas):
            print(*runner.log_lines(handle, each.name, replica), sep="", end="")
sys.exit(status.state != AppState.SUCCEEDED)
