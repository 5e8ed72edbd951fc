"""Every class of torchmetrics, with the arguments and the batches that it is tried on."""

import importlib
import inspect
import pkgutil
from functools import cache, partial

import torch
import torchmetrics
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy
from torchmetrics.functional.audio import scale_invariant_signal_noise_ratio
from torchmetrics.regression import MeanAbsoluteError, MeanSquaredError

CLASSES = 4
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "table"]


@cache
def all_classes():
    """By "domain.Name". Deprecated aliases and other private modules are left out."""
    found = {}
    for module in pkgutil.walk_packages(torchmetrics.__path__, "torchmetrics."):
        if ".functional" not in module.name and "._" not in module.name:
            for name, value in vars(importlib.import_module(module.name)).items():
                is_metric = inspect.isclass(value) and issubclass(value, torch.nn.Module)
                is_metric = is_metric and (issubclass(value, torchmetrics.Metric) or name == "MetricTracker")
                if is_metric and value.__module__ == module.name and not name.startswith("_"):
                    found[f"{module.name.split('.')[1]}.{name}"] = value
    return found


class Draw:
    """One batch of each form. It has a generator of its own, since ranks may be threads."""

    def __init__(self, seed, size):
        self.seed, self.size, self._generator = seed, size, torch.Generator().manual_seed(seed)

    def floats(self, *shape):
        return torch.rand(self.size, *shape, generator=self._generator)

    def ints(self, high, *shape):
        return torch.randint(high, (self.size, *shape), generator=self._generator)

    def pair(self, *shape):
        target = self.floats(*shape) + 0.1
        return 0.7 * target + 0.3 * self.floats(*shape), target

    def binary(self):
        return self.floats(), self.ints(2)

    def multiclass(self):
        return (3 * self.floats(CLASSES)).softmax(1), self.ints(CLASSES)

    def multilabel(self):
        return self.floats(CLASSES), self.ints(2, CLASSES)

    def groups(self):
        return *self.binary(), torch.arange(self.size) % 2

    def labels(self):
        return self.ints(CLASSES), self.ints(CLASSES)

    def clusters(self):
        return self.floats(3), self.ints(3)

    def values(self):
        return (self.floats() - 0.5,)

    def queries(self):
        """With many tied scores, and each query spread over the batches."""
        return self.ints(4) / 4 + 0.125, self.ints(2), self.ints(3)

    def images(self, side=16):
        return self.pair(3, side, side)

    def pansharpened(self):
        return self.floats(3, 32, 32), {
            "ms": self.floats(3, 16, 16),
            "pan": self.floats(3, 32, 32),
            "pan_lr": self.floats(3, 16, 16),
        }

    def generated(self):
        return self.floats(3, 4, 4) + self.seed % 2, self.seed % 2 == 0

    def masks(self):
        return self.ints(2, CLASSES, 6, 6), self.ints(2, CLASSES, 6, 6)

    def panoptic(self):
        target = torch.stack([self.ints(3, 5, 5), torch.zeros(self.size, 5, 5, dtype=torch.int64)], -1)
        return target * (self.floats(5, 5, 1) < 0.9), target

    def sentences(self):
        return [" ".join(WORDS[word] for word in row) for row in self.ints(4, 7).tolist()]

    def transcripts(self):
        return self.sentences(), self.sentences()

    def translations(self):
        return self.sentences(), [*map(list, zip(self.sentences(), self.sentences(), strict=True))]

    def answers(self):
        ids = [f"{self.seed} {index}" for index in range(self.size)]
        rows = list(zip(ids, *self.transcripts(), strict=True))
        return (
            [{"id": key, "prediction_text": text} for key, text, _ in rows],
            [{"id": key, "answers": {"answer_start": [0], "text": [text]}} for key, _, text in rows],
        )


class Features(torch.nn.Module):
    num_features = 6

    def forward(self, images):
        return images.flatten(1)[:, : self.num_features].float()


def pairs(*shape):
    return lambda draw: draw.pair(*shape)


def _classification(name, cls):
    """The classes without a prefix only pick one of the others."""
    task = next((each for each in ("Binary", "Multiclass", "Multilabel") if name.startswith(each)), None)
    wanted = inspect.signature(cls.__init__ if task else cls.__new__).parameters
    offered = {
        "num_classes": CLASSES,
        "num_labels": CLASSES,
        "task": "multiclass",
        "beta": 2.0,
        "num_groups": 2,
    }
    offered |= {f"min_{each}": 0.4 for each in ("precision", "recall", "sensitivity", "specificity")}
    if task:
        del offered["task"]
    draw = Draw.groups if "num_groups" in wanted else getattr(Draw, (task or "multiclass").lower())
    return {key: value for key, value in offered.items() if key in wanted}, draw


# For a domain, or a class that differs from its domain: the constructor's arguments, and the batch.
_OF_DOMAINS = {
    "aggregation": ({}, Draw.values),
    "audio": ({}, pairs(2, 64)),
    "clustering": ({}, Draw.labels),
    "detection": ({"things": {0, 1}, "stuffs": {2}}, Draw.panoptic),
    "image": ({}, Draw.images),
    "nominal": ({"num_classes": CLASSES}, Draw.labels),
    "regression": ({}, Draw.pair),
    "retrieval": ({}, Draw.queries),
    "segmentation": ({"num_classes": CLASSES}, Draw.masks),
    "shape": ({}, pairs(5, 2)),
    "text": ({}, Draw.transcripts),
}
_OF_CLASSES = {
    "ComplexScaleInvariantSignalNoiseRatio": ({}, pairs(4, 8, 2)),
    "PermutationInvariantTraining": ({"metric_func": scale_invariant_signal_noise_ratio}, pairs(2, 64)),
    "SignalDistortionRatio": ({"filter_length": 8}, pairs(64)),
    "PerceptualEvaluationSpeechQuality": ({"fs": 8000, "mode": "nb"}, pairs(8000)),
    "ShortTimeObjectiveIntelligibility": ({"fs": 8000}, pairs(8000)),
    "SpeechReverberationModulationEnergyRatio": ({"fs": 8000}, lambda draw: (draw.floats(8000),)),
    "ClusterAccuracy": ({"num_classes": CLASSES}, Draw.labels),
    "CalinskiHarabaszScore": ({}, Draw.clusters),
    "DaviesBouldinScore": ({}, Draw.clusters),
    "DunnIndex": ({}, Draw.clusters),
    "FrechetInceptionDistance": ({"feature": Features()}, Draw.generated),
    "MemorizationInformedFrechetInceptionDistance": ({"feature": Features()}, Draw.generated),
    "KernelInceptionDistance": ({"feature": Features(), "subsets": 3, "subset_size": 5}, Draw.generated),
    "InceptionScore": ({"feature": Features(), "splits": 3}, lambda draw: (draw.floats(3, 4, 4),)),
    "MultiScaleStructuralSimilarityIndexMeasure": (
        {"betas": (0.4, 0.6), "kernel_size": 3, "sigma": 0.5},
        Draw.images,
    ),
    "PeakSignalNoiseRatio": ({"data_range": 1.0}, Draw.images),
    "PeakSignalNoiseRatioWithBlockedEffect": ({"data_range": 1.0}, pairs(1, 16, 16)),
    "QualityWithNoReference": ({}, Draw.pansharpened),
    "SpatialDistortionIndex": ({}, Draw.pansharpened),
    "TotalVariation": ({}, lambda draw: (draw.floats(3, 8, 8),)),
    "VisualInformationFidelity": ({}, pairs(1, 41, 41)),
    "LipVertexError": ({"mouth_map": [0, 2]}, pairs(4, 3)),
    "FleissKappa": ({}, lambda draw: (draw.ints(5, 3),)),
    "ContinuousRankedProbabilityScore": ({}, lambda draw: (draw.floats(5), draw.floats())),
    "CosineSimilarity": ({}, pairs(5)),
    "CriticalSuccessIndex": ({"threshold": 0.5}, Draw.pair),
    "JensenShannonDivergence": ({}, pairs(5)),
    "KLDivergence": ({}, pairs(5)),
    "MinkowskiDistance": ({"p": 3}, Draw.pair),
    "BLEUScore": ({}, Draw.translations),
    "CHRFScore": ({"n_char_order": 2, "n_word_order": 1}, Draw.translations),
    "SacreBLEUScore": ({}, Draw.translations),
    "TranslationEditRate": ({}, Draw.translations),
    "Perplexity": ({}, lambda draw: (draw.floats(3, 5), draw.ints(5, 3))),
    # Its default also splits sentences, with a model that it downloads.
    "ROUGEScore": ({"rouge_keys": ("rouge1", "rougeL")}, Draw.transcripts),
    "SQuAD": ({}, Draw.answers),
}
# Each needs inner metrics of its own.
_OF_WRAPPERS = {
    "BinaryTargetTransformer": (
        lambda cls: cls(BinaryAccuracy(), threshold=0.5),
        lambda draw: (draw.floats(), draw.floats()),
    ),
    "BootStrapper": (lambda cls: cls(MeanSquaredError()), Draw.pair),
    "ClasswiseWrapper": (lambda cls: cls(MulticlassAccuracy(CLASSES, average=None)), Draw.multiclass),
    "CompositionalMetric": (lambda _: 2 * MeanSquaredError() + MeanAbsoluteError(), Draw.pair),
    "LambdaInputTransformer": (
        lambda cls: cls(MeanSquaredError(), transform_pred=lambda x: 1 - x),
        Draw.pair,
    ),
    "MetricInputTransformer": (lambda cls: cls(MeanSquaredError()), Draw.pair),
    "MetricTracker": (lambda cls: cls(MeanSquaredError()), Draw.pair),
    "MinMaxMetric": (lambda cls: cls(MeanSquaredError()), Draw.pair),
    "MultioutputWrapper": (lambda cls: cls(MeanSquaredError(), 3), pairs(3)),
    "MultitaskWrapper": (
        lambda cls: cls({"a": MeanSquaredError(), "b": BinaryAccuracy()}),
        lambda draw: tuple({"a": a, "b": b} for a, b in zip(draw.pair(), draw.binary(), strict=True)),
    ),
    "Running": (lambda cls: cls(MeanSquaredError()), Draw.pair),
}


def case(full_name):
    """A function that builds the class, and one that gives the arguments of its update for a `Draw`."""
    (domain, name), cls = full_name.split("."), all_classes()[full_name]
    if name in _OF_WRAPPERS:
        build, draw = _OF_WRAPPERS[name]
        return partial(build, cls), draw
    if domain == "classification":
        arguments, draw = _classification(name, cls)
    else:
        arguments, draw = _OF_CLASSES.get(name) or _OF_DOMAINS[domain]
    return partial(cls, **arguments), draw


def batches_of(draw, sizes=(9, 6, 12, 7, 8)):
    return [draw(Draw(seed, size)) for seed, size in enumerate(sizes)]


def plain_result(metric, batches):
    for batch in batches:
        metric.update(*batch)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return metric.compute()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
