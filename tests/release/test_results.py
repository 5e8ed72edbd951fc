"""Metrics give the bits that each release gave, and go on from the states that it saved."""

import gzip
import importlib
import io
import json
import math
import pkgutil
from functools import cache, partial
from pathlib import Path
from unittest import mock

import ignite.metrics
import numpy as np
import pytest
import torch
from ignite.engine import Engine

import instep.metrics as m
from instep.distributed import train_loader
from instep.handlers import EarlyStopping
from instep.metrics.exact import sum_each_sample, sum_over_elements
from instep.metrics.statistics import Count, Histogram, Max, Min, Samples, Sum

import catalogue

HERE = Path(__file__).parent
ALL_ROWS = [
    row
    for family in pkgutil.iter_modules(catalogue.__path__)
    for row in importlib.import_module(f"catalogue.{family.name}").ROWS
]
# A row only builds the metric. Its data is the release's own copy.
ROWS = {str(row): row for row in ALL_ROWS}

# The last bits of log and exp depend on the processor. These are the starts of the cases' names.
USES_LOG_OR_EXP = (
    "Bleu",
    "Entropy",
    "EpochMetric-scores",
    "Geometric",
    "JSDivergence",
    "KLDivergence",
    "MeanPairwiseDistance-p=0.5",
    "MeanPairwiseDistance-p=3",
    "MutualInformation",
    "NDCG",
    "PSNR",
    "Perplexity",
    "SSIM",
)
EXCEPT = "SSIM-uniform"


@cache
def stored(version, file):
    data = (HERE / version / file).read_bytes()
    if file.endswith(".json"):
        return json.loads(data)
    return torch.load(io.BytesIO(gzip.decompress(data)), weights_only=True)


def pinned(file):
    versions = sorted(path.parent.name for path in HERE.glob(f"*/{file}"))
    cases = [(version, name) for version in versions for name in stored(version, file)]
    return pytest.mark.parametrize(("version", "name"), cases)


def plain(value):
    """A result as JSON can hold it, with its types."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return {str(value.dtype): value.tolist()}
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return {"tuple": plain(list(value))}
    return list(map(plain, value)) if isinstance(value, list) else value


def leaves(value, place=()):
    if isinstance(value, dict | list | tuple) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*place, key))
    else:
        yield place, value


def assert_as_released(name, result, released):
    today, released = dict(leaves(plain(result))), dict(leaves(released))
    assert today.keys() == released.keys()
    may_differ = name.startswith(USES_LOG_OR_EXP) and not name.startswith(EXCEPT)

    def is_same(new, old):
        if isinstance(new, float) and isinstance(old, float):
            return new.hex() == old.hex() or (may_differ and math.isclose(new, old, rel_tol=1e-14))
        return type(new) is type(old) and new == old

    assert {at: (today[at], old) for at, old in released.items() if not is_same(today[at], old)} == {}


# torch's root is MKL's, whose last bit depends on the processor. NumPy's is the nearest float everywhere.
with_nearest_roots = mock.patch.object(
    torch.Tensor, "sqrt_", lambda squares: squares.copy_(torch.from_numpy(np.sqrt(squares.numpy())))
)


@with_nearest_roots
def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def part_of(output, rows):
    return tuple(column[rows] for column in output) if isinstance(output, tuple) else output[rows]


@pinned("rows.json")
def test_a_catalogue_row_gives_the_same_bits(version, name):
    result = computed(ROWS[name].build(), stored(version, "inputs.pt.gz")[name])
    assert_as_released(name, result, stored(version, "rows.json")[name])


# Wide samples, whose results depend on the order of the additions within a sample.

SAMPLES = 6
# Up to 4 blocks of 4096 elements, and beyond that 4 wider ones.
WIDTHS = [3, 7, 64, 1001, 4095, 4096, 4097, 6001, 8191, 8192, 8193, 12289, 16383, 16384, 16385, 16390, 20001]
VECTORS = [(width,) for width in (*WIDTHS, 70001)]
ANY_SHAPE = [*VECTORS, (3, 75, 77), (300001,)]
CLASSES = [(7,), (1001,), (4096,), (4097,), (16385,), (37, 3, 5)]
IMAGES = [(1, 64, 64), (3, 65, 67), (7, 13, 17)]


@cache
def wide_pair(shape, dtype):
    """Made from integers, without rounding, so that they are the same everywhere. All bits are in use."""
    random, size = np.random.RandomState(math.prod(shape)), (2, SAMPLES, *shape)
    bits = {"float32": 24, "float64": 53}[dtype]
    whole = random.randint(-(2**bits), 2**bits, size, dtype=np.int64)
    exponents = random.randint(-12, 3, size, dtype=np.int32) - bits
    return tuple(torch.from_numpy(np.ldexp(whole.astype(np.float64), exponents).astype(dtype)))


def on_pairs(make, targets=lambda y: y):
    """Each sample's result, since a mean can hide a last bit, and then that of the batch."""

    def results(y_pred, y):
        parts = [*(slice(i, i + 1) for i in range(SAMPLES)), slice(None)]
        return [computed(make(), part_of((y_pred, targets(y)), rows)) for rows in parts]

    return results


WIDE = {
    "sum_each_sample": (lambda y_pred, y: sum_each_sample(y), ANY_SHAPE),
    "sum_over_elements": (partial(sum_over_elements, torch.Tensor.mul_), ANY_SHAPE),
    "MeanAbsoluteError": (on_pairs(m.MeanAbsoluteError), ANY_SHAPE),
    "MeanSquaredError": (on_pairs(m.MeanSquaredError), ANY_SHAPE),
    "RootMeanSquaredError": (on_pairs(partial(m.RootMeanSquaredError, divide_by="elements")), VECTORS),
    "CosineSimilarity": (on_pairs(m.CosineSimilarity), ANY_SHAPE),
    "Loss": (on_pairs(partial(m.Loss, torch.sub)), ANY_SHAPE),
    "MeanPairwiseDistance-p=1": (on_pairs(partial(m.MeanPairwiseDistance, p=1)), VECTORS),
    "MeanPairwiseDistance-p=2": (on_pairs(m.MeanPairwiseDistance), ANY_SHAPE),
    "MeanPairwiseDistance-p=3": (on_pairs(partial(m.MeanPairwiseDistance, p=3)), CLASSES),
    "PSNR": (on_pairs(partial(m.PSNR, 8)), [*IMAGES, (3, 75, 77)]),
    "SSIM": (lambda a, b: on_pairs(partial(m.SSIM, 8))(a, a + b / 4), IMAGES),
    "SSIM-uniform": (on_pairs(partial(m.SSIM, 8, gaussian=False)), IMAGES),
    "Entropy": (on_pairs(m.Entropy), CLASSES),
    # A small divergence is a difference of close logarithms, which magnifies their last bits.
    "KLDivergence": (lambda a, b: on_pairs(m.KLDivergence)(a, 16 * b), CLASSES),
    "JSDivergence": (on_pairs(m.JSDivergence), CLASSES),
    # That of one sample is 0, less rounding.
    "MutualInformation": (lambda a, b: computed(m.MutualInformation(), (4 * a, b)), CLASSES[:2]),
    "Perplexity": (on_pairs(m.Perplexity, lambda y: y.argmax(1)), CLASSES),
    "NDCG": (on_pairs(partial(m.NDCG, top_k=[5, 999], relevance_threshold=0), torch.abs), CLASSES[:4]),
}


def wide_result(name, case):
    dtype, *shape = case.split()
    return WIDE[name][0](*wide_pair(tuple(map(int, shape)), dtype))


@pytest.mark.slow
@pinned("wide.json")
def test_wide_samples_give_the_same_bits(version, name):
    released = stored(version, "wide.json")[name]
    assert_as_released(name, {case: wide_result(name, case) for case in released}, released)


# Saved states.


class UsersOwn(m.Metric):
    def __init__(self, limit=1.0):
        self.limit = limit
        super().__init__()

    def terms(self, batch):
        return {
            "near": Count(batch.error.abs() <= self.limit),
            "cubes": Sum(batch.error * batch.error * batch.error),
            "high": Max(batch.error),
            "low": Min(batch.error),
            "signs": Histogram((batch.error > 0).long(), (2,)),
            "targets": Samples(batch.y),
        }

    def formula(self, total):
        names = ("near", "cubes", "high", "low", "signs", "targets")
        return {name: getattr(total, name) for name in names}


def errors():
    return {"mae": m.MeanAbsoluteError(), "mse": m.MeanSquaredError()}


def nested():
    mae, mse = errors().values()
    return m.MetricGroup({"sum": -mae + abs(mse) * mae, "inner": m.MetricGroup({"own": UsersOwn()})})


def with_nan(output):
    return output[0].index_fill(0, torch.tensor(0), math.nan), output[1]


# Each gets the same five steps of (y_pred, y), through its function, and is saved after two.
OTHERS = {
    "a user's subclass": (partial(UsersOwn, limit=0.5), tuple),
    "a flag for NaN": (m.MeanAbsoluteError, lambda step: with_nan(step) if len(step[0]) == 3 else step),
    "nested composites": (nested, tuple),
    "MetricsLambda of a function": (lambda: m.MetricsLambda(max, *errors().values()), tuple),
    "ignite's MetricGroup": (lambda: ignite.metrics.MetricGroup(errors()), tuple),
    "RunningAverage of a metric": (lambda: m.RunningAverage(m.MeanSquaredError(), alpha=0.9), tuple),
    "RunningAverage of numbers": (
        lambda: m.RunningAverage(output_transform=float),
        lambda step: step[0][0].item(),
    ),
    "RunningAverage in mid-window": (
        lambda: m.RunningAverage(output_transform=torch.clone, alpha=0.75, per_sample=True, every=4),
        lambda step: step[0],
    ),
}


def build(name):
    return OTHERS[name][0]() if name in OTHERS else ROWS[name].build()


def before_and_after(name, inputs):
    """The updates before the state is saved, and those after."""
    if name in OTHERS:
        steps = [OTHERS[name][1](tuple(side[0] for side in wide_pair((n,), "float64"))) for n in range(3, 8)]
        return steps[:2], steps[2:]
    output = inputs[name]
    if isinstance(output, torch.Tensor) and output.ndim == 1:
        return [output], [output.flip(0)]
    half = len(output[0] if isinstance(output, tuple) else output) // 2
    return [part_of(output, slice(half))], [part_of(output, slice(half, None))]


@with_nearest_roots
def state_after(metric, outputs):
    for output in outputs:
        metric.update(output)
    return metric.state_dict()


def names_in(state):
    """Every key with its place, and every text: classes, statistics, configuration and layouts."""
    names = set()
    for place, value in leaves(state):
        names |= {place[: end + 1] for end, key in enumerate(place) if isinstance(key, str)}
        if isinstance(value, str):
            names.add((*place, value))
    return names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*NaN")
@pinned("continued.json")
def test_a_metric_goes_on_from_the_saved_state(version, name):
    metric, (_, rest) = build(name), before_and_after(name, stored(version, "inputs.pt.gz"))
    metric.load_state_dict(stored(version, "states.pt.gz")[name])
    assert_as_released(name, computed(metric, *rest), stored(version, "continued.json")[name])


@pinned("continued.json")
def test_a_state_still_has_the_stored_names(version, name):
    first, _ = before_and_after(name, stored(version, "inputs.pt.gz"))
    # The key "restored" marks a state as one rank's. Such states load, but are no longer written.
    names = {each for each in names_in(stored(version, "states.pt.gz")[name]) if each[-1] != "restored"}
    assert names - names_in(state_after(build(name), first)) == set()


each_release = pytest.mark.parametrize("version", sorted(p.parent.name for p in HERE.glob("*/states.pt.gz")))


def used_frequency():
    frequency = m.Frequency()
    frequency.update(1000)
    frequency.update(234)
    return frequency


@each_release
def test_frequency_goes_on_from_the_saved_state(version):
    states, frequency = stored(version, "states.pt.gz"), m.Frequency()
    frequency.load_state_dict(states["Frequency"])
    assert frequency.compute() == states["the rate of Frequency"]
    # No items, and more time.
    assert 0 < computed(frequency, 0) < states["the rate of Frequency"]
    assert frequency.num_samples == 3
    assert names_in(states["Frequency"]) <= names_in(used_frequency().state_dict())


def stopper_after(scores, state=None):
    """An EarlyStopping that has seen a score in each epoch, and how many epochs it allowed."""
    trainer = Engine(lambda engine, batch: None)
    stopper = EarlyStopping(3, lambda engine: scores[engine.state.epoch - 1], trainer, mode="min")
    stopper.attach(trainer)
    if state is not None:
        stopper.load_state_dict(state)
    return stopper, trainer.run([0], max_epochs=len(scores)).epoch


def used_stopper():
    return stopper_after([0.7, 0.1, 0.3])[0]


@each_release
def test_early_stopping_goes_on_from_the_saved_state(version):
    state = stored(version, "states.pt.gz")["EarlyStopping"]
    stopper, epochs = stopper_after([0.2, 0.15, 0.05, 0.01], state)
    assert (epochs, stopper.best_score, stopper.counter) == (2, 0.1, 3)
    assert names_in(state) <= names_in(used_stopper().state_dict())


def new_loader():
    return train_loader(range(23), 5, seed=7)


def used_loader():
    """In its second epoch, with two batches to go."""
    loader = new_loader()
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    return loader, batches


@each_release
def test_train_loader_goes_on_from_the_saved_state(version):
    states, loader = stored(version, "states.pt.gz"), new_loader()
    loader.load_state_dict(states["train_loader"])
    assert [batch.tolist() for _ in range(2) for batch in loader] == states["the batches of train_loader"]
    assert names_in(states["train_loader"]) <= names_in(used_loader()[0].state_dict())
