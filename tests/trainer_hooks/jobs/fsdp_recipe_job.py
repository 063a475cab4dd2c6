"""Runs the manual's recipe for FSDP with distributed checkpoints, as it is written there."""

import sys

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import ROOT
from tests.trainer_hooks import harness


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    def forward(self, batch):
        harness.die_at(int(batch[0, 0]))
        return self.blocks(batch).square().mean()


def recipe():
    """Returns its code, with a save every four steps."""
    page = (ROOT / "docs/trainers.md").read_text()
    code = page.partition("### Recipe: FSDP")[2].partition("```py\n")[2].partition("```")[0]
    assert "% 1000" in code
    return code.replace("% 1000", "% 4")


if __name__ == "__main__":
    from trainer_hooks.pytorch import measure

    torch.distributed.init_process_group("gloo")
    names = {
        "torch": torch,
        "measure": measure,
        "StatefulDataLoader": StatefulDataLoader,
        "model": Model(),
        # Each row holds the number of the step that trains on it.
        "dataset": [torch.full((4,), float(step)) for step in range(1, 11)],
        "resume_from": sys.argv[1] if len(sys.argv) > 1 else None,
    }
    exec(recipe(), names)
    torch.distributed.destroy_process_group()
