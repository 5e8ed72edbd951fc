"""The FSDP recipe prints what its page says, and trains what plain torch trains with no shards or restart."""

import pytest
import torch
from torch import nn

from instep.distributed import train_loader
from instep.handlers import Checkpoint

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/fsdp.md"


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))


def train_unsharded(epochs):
    torch.manual_seed(0)
    x, model, lines = torch.randn(421, 8), network(), []
    y, optimizer = x[:, :3].argmax(1), torch.optim.Adam(model.parameters(), lr=0.003)
    order = train_loader(range(320), batch_size=32)
    for epoch in range(1, epochs + 1):
        for rows in order:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        best = model(x[320:]).topk(2)
        # So another CPU's rounding cannot change what the page shows.
        assert (best.values[:, 0] - best.values[:, 1]).min() > 1e-4
        lines.append(f"epoch {epoch}: accuracy {(best.indices[:, 0] == y[320:]).sum().item() / 101:.3f}")
    return model, lines


@pytest.mark.slow
def test_it_trains_evaluates_saves_and_resumes(tmp_path):
    script_of(PAGE, tmp_path / "train.py")
    (commands,), (shown,) = blocks(PAGE, "sh"), blocks(PAGE, "text")
    printed = [
        run_python(*command.split()[1:], cwd=tmp_path).splitlines() for command in commands.splitlines()
    ]

    expected, lines = train_unsharded(epochs=4)
    assert printed == [lines[:2], lines[2:]]
    assert shown.splitlines() == lines

    (folder,) = (tmp_path / "run").iterdir()
    assert folder.name == "checkpoint_40.pt"
    assert len(list(folder.glob("*.distcp"))) == 2
    Checkpoint.load_objects({"model": (loaded := network())}, folder)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
