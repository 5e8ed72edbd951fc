"""docs/recipes/plain-loop.md, on two Gloo ranks."""

import pytest
import torch

from instep.distributed import train_loader

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/plain-loop.md"


def in_one_process():
    """The same global batches, with torch alone for the gradients and the accuracy."""
    torch.manual_seed(0)
    x = torch.randn(601, 4)
    y = (x.sum(1) + torch.randn(601) > 0).long()
    model, batches = torch.nn.Linear(4, 2), train_loader(range(500), 32, device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in (1, 2):
        for rows in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        right = (model(x[500:]).argmax(1) == y[500:]).sum().item()
        yield f"epoch {epoch}: accuracy {right / 101:.4f} on 101 samples\n"


@pytest.mark.slow
def test_it_prints_what_one_process_computes(tmp_path):
    script_of(PAGE, tmp_path / "train.py")
    (command,), (shown,) = blocks(PAGE, "sh"), blocks(PAGE, "text")
    printed = run_python("-m", "instep.cli", *command.split()[1:], cwd=tmp_path)
    assert printed == shown == "".join(in_one_process())
