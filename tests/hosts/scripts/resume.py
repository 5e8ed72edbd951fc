"""Training that resumes, and writes down which samples each step took.

At a step for which the folder has a file `pause-at-<step>`, the ranks keep meeting until they are ended.
"""

import argparse
import json
import os
import socket
import time
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from joining import WAYS, run_as_rank

from instep.distributed import parallelize, train_loader, world
from instep.handlers import Checkpoint, Preemption

parser = argparse.ArgumentParser()
parser.add_argument("way", choices=WAYS)
parser.add_argument("folder", type=Path)
parser.add_argument("--until-size", type=int, help="go on until that many ranks have done a whole epoch")
options = parser.parse_args()


def main():
    torch.manual_seed(0)
    features = torch.randn(48, 3)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model, optimizer = parallelize(model, torch.optim.Adam(model.parameters()), reproducible=True, seed=0)
    rank, size = world().rank, world().size
    # The first rank of each start names it for all.
    started = world().broadcast(time.time_ns())

    def step(engine, samples):
        optimizer.zero_grad()
        model(features[samples]).square().mean().backward()
        optimizer.step()
        with open(options.folder / f"{socket.gethostname()}.steps", "a") as file:
            print(json.dumps([started, engine.state.iteration, samples.tolist()]), file=file)
        if (options.folder / f"pause-at-{engine.state.iteration}").exists():
            pause(engine.state.iteration)

    trainer = Engine(step)
    state = {"trainer": trainer, "model": model, "optimizer": optimizer}
    checkpoint = Checkpoint(state, options.folder / "checkpoints", n_saved=2, resume=True)
    checkpoint.attach(trainer, event=Events.ITERATION_COMPLETED(every=3))
    if options.until_size:
        # An agent whose worker ends with 0 takes the job for done.
        Preemption(checkpoint, exit_code=75).attach(trainer)
        if size < options.until_size:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.sleep(0.1))
        else:
            epochs = iter([False, True])
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: next(epochs) and trainer.terminate())
    trainer.run(train_loader(range(48), batch_size=6), max_epochs=1000 if options.until_size else 3)
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    print(f"rank {rank} of {size} ends with {weights.numpy().tobytes().hex()}")


def pause(iteration):
    world().barrier()
    print(f"paused at {iteration} in process {os.getpid()}")
    while True:
        world().barrier()
        time.sleep(0.1)


run_as_rank(options.way, main)
