"""Trains on 2 ranks, then scores the best weights on 1, 2 and 3 ranks beside an independent reference."""

import argparse
import sys
from fractions import Fraction
from pathlib import Path

import torch
from ignite.engine import create_supervised_evaluator
from tasks import TASKS
from torch.utils.data import DataLoader
from train import train

from instep.distributed import eval_loader, launch, world
from instep.handlers import Checkpoint, evaluate

BATCH_SIZE = 50
WORLD_SIZES = (1, 2, 3)


def train_all(folder):
    """Returns each task's file with the best weights, or None if the job was told to stop."""
    weights = {}
    for name in TASKS:
        if world().rank == 0:
            print(f"\nTraining on {name}", flush=True)
        _, stopped_by, weights[name] = train(name, folder / name)
        if stopped_by == "Preemption":
            return None
    return weights


def trained_task(name, weights):
    task = TASKS[name]()
    Checkpoint.load_objects({"model": task.model}, weights[name])
    return task


def score_all(weights):
    scores = {}
    for name in TASKS:
        task = trained_task(name, weights)
        evaluator = create_supervised_evaluator(task.model.to(world().device), task.metrics)
        results = evaluate(evaluator, eval_loader(task.validation, BATCH_SIZE))
        scores |= {f"{name} {metric}": result for metric, result in results.items()}
    return scores


def references(weights):
    """Without instep's metrics: each sample's own value, then their mean in exact fractions, rounded once."""
    # As in the ranks. A model's own outputs change with the number of threads.
    torch.set_num_threads(1)

    def exact_mean(name, per_sample):
        task = trained_task(name, weights)
        values = []
        with torch.no_grad():
            for features, y in DataLoader(task.validation, BATCH_SIZE):
                values += per_sample(task.model.eval()(features), y).flatten().tolist()
        return float(sum(map(Fraction, values)) / len(values))

    def bias(y_pred, y):
        y_pred, y = y_pred.double(), y.double()
        return 2 * (y - y_pred) / (y + y_pred)

    return {
        "digits accuracy": exact_mean("digits", lambda scores, y: scores.argmax(1) == y),
        "digits loss": exact_mean("digits", torch.nn.CrossEntropyLoss(reduction="none")),
        "diabetes fractional bias": exact_mean("diabetes", bias),
        "diabetes loss": exact_mean("diabetes", torch.nn.MSELoss(reduction="none")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--folder", type=Path, default=Path("runs/demo"), help="for checkpoints and logs")
    options = parser.parse_args()

    weights = launch(train_all, options.folder, backend=options.backend, nprocs=2)[0]
    if weights is None:
        sys.exit(f"Stopped, and saved in {options.folder}. Run it again to go on.")
    print("\nScoring", " and ".join(weights.values()))

    by_size = [launch(score_all, weights, backend=options.backend, nprocs=size) for size in WORLD_SIZES]
    heads = [f"{size} rank{'s' * (size > 1)}" for size in WORLD_SIZES]
    print(f"\n{'':25}" + "".join(f"{head:>23}" for head in [*heads, "reference"]))
    right = references(weights)
    for metric, reference in right.items():
        row = [*(by_rank[0][metric] for by_rank in by_size), reference]
        print(f"{metric:25}" + "".join(f"{value!r:>23}" for value in row))

    if any(scores != right for by_rank in by_size for scores in by_rank):
        sys.exit("\nA rank's results differ from the reference.")
    print("\nEvery rank got the same bits at every world size, and they are those of the exact mean.")


if __name__ == "__main__":
    main()
