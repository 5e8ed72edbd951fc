"""Compares two models of how diabetes progresses: by sex, as a pair, and on the patients they miss most.

    instep run --backend gloo -n 3 examples/compare_models.py patients.csv

The output is the same on any number of ranks.
"""

import csv
import sys
from operator import itemgetter

from ignite.engine import Engine
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

from instep.distributed import eval_loader, launch, world
from instep.handlers import Predictions, TextLog, evaluate
from instep.metrics import Bootstrap, BySlice, MeanAbsoluteError


def compare(path="patients.csv"):
    features, progression = load_diabetes(return_X_y=True, scaled=False)
    models = {"line": LinearRegression(), "tree": DecisionTreeRegressor(max_depth=4, random_state=0)}
    for model in models.values():
        model.fit(features[::2], progression[::2])

    def step(engine, batch):
        x, y = batch
        predictions = {name: model.predict(x) for name, model in models.items()}
        return {**predictions, "y": y, "sex": [f"sex {code:.0f}" for code in x[:, 1]]}

    evaluator = Engine(step)
    line, tree = (MeanAbsoluteError(itemgetter(name, "y")) for name in models)
    BySlice(Bootstrap(line), by="sex").attach(evaluator, "line's error")
    BySlice(Bootstrap(tree), by="sex").attach(evaluator, "tree's error")
    Bootstrap(tree - line).attach(evaluator, "tree's error - line's")
    Predictions({"y": "y", "line": "line", "error": line.per_sample}, path).attach(evaluator)
    TextLog().attach(evaluator)
    evaluate(evaluator, eval_loader(list(zip(features[1::2], progression[1::2], strict=True)), batch_size=32))

    if world().rank == 0:
        with open(path, newline="") as file:
            worst = sorted(csv.DictReader(file), key=lambda row: -float(row["error"]))[:10]
        print("The line's worst ten:")
        for row in worst:
            print(f"  patient {row['index']:>3}: {float(row['line']):5.1f} for {float(row['y']):3.0f}")


if __name__ == "__main__":
    launch(compare, *sys.argv[1:])
