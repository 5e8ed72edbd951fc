"""COCO's twelve numbers for 1,000 images of 100 detections, beside the tools that are made for that.

python benchmarks/detection.py [--rounds 3] [--without pycocotools]

Every library starts from the same tensors, and takes them in the quickest form that it has. For the others,
the time of the evaluation alone is given too, without that conversion and the building of their indices.
instep loads Numba only where boxes are crowded, as in the last row.
"""

import argparse
import contextlib
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from markdown_tables import print_head, print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
sys.path.insert(0, str(Path(__file__).parent / "speed"))
from families.detection import TOOLS, in_cocos_order, scenes, summary_of
from report import figure

from instep.metrics import CommonObjectDetectionMetrics

from kernel_paths import without_kernels

IMAGES, DETECTIONS, BATCH = 1000, 100, 16
OBJECTS_AND_CLASSES = (7, 80), (100, 80), (100, 1)


def with_instep(path, y_pred, y, classes):
    with path():
        metric = CommonObjectDetectionMetrics(classes)
        for start in range(0, len(y), BATCH):
            metric.update((y_pred[start : start + BATCH], y[start : start + BATCH]))
        result = metric.compute()
    return in_cocos_order(result), None


def with_tool(name, *work):
    evaluator = TOOLS[name](*work)
    start = time.process_time()
    return summary_of(evaluator), time.process_time() - start


LIBRARIES = {
    "instep": partial(with_instep, contextlib.nullcontext),
    "instep without Numba": partial(with_instep, without_kernels),
    **{name: partial(with_tool, name) for name in TOOLS},
}


def without_ties(y_pred):
    """The same ranking. With ties, the others' results depend on the order of the images."""
    ranks = torch.cat([image["scores"] for image in y_pred]).argsort().argsort() + 1
    for image, scores in zip(y_pred, (ranks / len(ranks)).split(DETECTIONS), strict=True):
        image["scores"] = scores


def cell_for(run, work, rounds, expected):
    times = []
    # The first round loads what it needs. One that takes many seconds is not repeated.
    while len(times) <= rounds and not (times and times[0][0] > 10):
        start = time.process_time()
        result, alone = run(*work)
        times.append((time.process_time() - start, alone))
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12)
    whole, alone = zip(*(times[1:] or times), strict=True)
    return figure(1e3 * median(whole)) + ("" if None in alone else f" ({figure(1e3 * median(alone))})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", nargs="+", default=[], choices=LIBRARIES)
    options = parser.parse_args()
    libraries = {name: run for name, run in LIBRARIES.items() if name not in options.without}
    torch.set_num_threads(1)
    print("CPU time in ms, and in brackets that of the evaluation alone. All results agree to 1e-12.")
    print_head("Objects in an image", "Classes", *libraries)
    for objects, classes in OBJECTS_AND_CLASSES:
        torch.manual_seed(0)
        work = *scenes(IMAGES, DETECTIONS, objects, classes), classes
        without_ties(work[0])
        expected, _ = with_instep(without_kernels, *work)
        cells = [cell_for(run, work, options.rounds, expected) for run in libraries.values()]
        print_row(objects, classes, *cells)


if __name__ == "__main__":
    main()
