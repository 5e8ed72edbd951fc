"""Trains on 2 ranks, then scores the best weights on 1, 2 and 3 ranks beside an independent reference."""

import argparse
import sys
from fractions import Fraction
from pathlib import Path

import torch
from ignite.engine import create_supervised_evaluator
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error
from tasks import TASKS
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
    """From scikit-learn and fractions, in float64. torch's losses are float32, and so differ a little."""
    # As in the ranks. A model's own outputs change with the number of threads.
    torch.set_num_threads(1)

    def predictions_and_targets(name):
        task = trained_task(name, weights)
        features, targets = task.validation.tensors
        with torch.no_grad():
            predictions = torch.cat(
                [task.model.eval()(batch.clone()) for batch in features.split(BATCH_SIZE)]
            )
        return predictions.double().squeeze(1).numpy(), targets.double().flatten().numpy()

    scores, labels = predictions_and_targets("digits")
    y_pred, y = predictions_and_targets("diabetes")
    return {
        "digits accuracy": accuracy_score(labels, scores.argmax(1)),
        "digits loss": log_loss(labels, softmax(scores, axis=1)),
        "diabetes fractional bias": float(sum(map(Fraction, 2 * (y - y_pred) / (y + y_pred))) / len(y)),
        "diabetes loss": mean_squared_error(y, y_pred),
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
    for metric, reference in references(weights).items():
        row = [*(by_rank[0][metric] for by_rank in by_size), float(reference)]
        print(f"{metric:25}" + "".join(f"{value!r:>23}" for value in row))

    if any(scores != by_size[0][0] for by_rank in by_size for scores in by_rank):
        sys.exit("\nThe results differ between ranks.")
    print("\nEvery rank got the same bits at every world size.")


if __name__ == "__main__":
    main()
