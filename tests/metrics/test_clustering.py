"""The scores of a clustering: their corner cases, their options, and the number of threads."""

import math
import sys

import ignite.metrics.clustering
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from sklearn import metrics as sk
from threadpoolctl import threadpool_limits

from instep.distributed import MismatchError, world
from instep.metrics import Bootstrap, MetricGroup
from instep.metrics.clustering import CalinskiHarabaszScore, DaviesBouldinScore, SilhouetteScore
from instep.metrics.statistics.row_order import sorted_rows
from instep.testing import check_metric

from catalogue import seeded

pytestmark = pytest.mark.filterwarnings("error")

REFERENCES = {
    SilhouetteScore: sk.silhouette_score,
    DaviesBouldinScore: sk.davies_bouldin_score,
    CalinskiHarabaszScore: sk.calinski_harabasz_score,
}
each_score = pytest.mark.parametrize("kind", REFERENCES)


def blobs(size=60, features=4, clusters=3, dtype=torch.float64):
    labels = torch.arange(size) % clusters
    return (3 * torch.randn(size, features, generator=seeded(size)) + labels[:, None]).to(dtype), labels


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def silhouette(**kwargs):
    return SilhouetteScore(silhouette_kwargs=kwargs)


def close_to(value):
    return pytest.approx(value, rel=1e-12, abs=1e-12)


@each_score
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("shape", [(700, 130, 4), (600, 1, 2), (50, 7, 31)], ids=str)
def test_agrees_with_scikit_learn(kind, dtype, shape):
    features, labels = blobs(*shape, dtype=dtype)
    given = features.clone()
    # Alone in its cluster, a sample is not quite 0 from its centroid by scikit-learn's matrix product.
    is_rough = kind is DaviesBouldinScore and shape[2] > shape[0] / 2
    expected = (by_definition if is_rough else REFERENCES[kind])(features.double().numpy(), labels.numpy())
    assert computed(kind(), (features, labels)) == close_to(expected)
    assert torch.equal(features, given)


def by_definition(features, labels):
    clusters = [features[labels == label] for label in set(labels)]
    centroids = [points.mean(0) for points in clusters]
    spreads = [np.linalg.norm(points - points.mean(0), axis=1).mean() for points in clusters]
    pairs = list(zip(centroids, spreads, strict=True))
    return np.mean([max((s + t) / math.dist(c, d) for d, t in pairs if d is not c) for c, s in pairs])


@each_score
@pytest.mark.parametrize("rename", [lambda y: y > 0, lambda y: y / 2, lambda y: (y << 40) - 5])
def test_labels_are_any_numbers(kind, rename):
    features, labels = blobs(clusters=2)
    assert computed(kind(), (features, rename(labels))) == computed(kind(), (features, labels))


@each_score
@pytest.mark.parametrize("move", [lambda x: x + 2.0**40, lambda x: x * 2.0**-40], ids=["offset", "unit"])
def test_an_offset_or_a_unit_makes_no_difference(kind, move):
    features, labels = blobs(dtype=torch.int64)
    expected = computed(kind(), (features, labels))
    assert computed(kind(), (move(features.double()), labels)) == close_to(expected)


@pytest.mark.parametrize("size", [90, 600])
def test_wide_rows_with_ties_are_sorted_by_all_their_elements(size):
    features = torch.randn(size, 40, generator=seeded(0)).relu()
    features[::2, :20], features[::6] = 0, features[1].clone()
    labels = torch.randint(3, (size,), generator=seeded(1))
    ordered = [
        [*row.tolist(), label.item()] for row, label in zip(*sorted_rows([features, labels]), strict=True)
    ]
    assert ordered == sorted(torch.column_stack([features, labels]).tolist())


def test_bootstrap_warns_that_repeated_samples_make_small_clusters_look_tight():
    with pytest.warns(RuntimeWarning, match="the interval is shifted"):
        computed(Bootstrap(DaviesBouldinScore(), 50), blobs(90, 50))


@pytest.mark.parametrize("make", [*REFERENCES, lambda: silhouette(metric="cosine")])
def test_the_number_of_threads_makes_no_difference(make):
    output, before, results = blobs(301, 517), torch.get_num_threads(), set()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            with threadpool_limits(threads):
                results.add(computed(make(), output))
    finally:
        torch.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize(
    "kwargs",
    [
        {"metric": "l2"},
        {"metric": "euclidean", "squared": True},
        {"metric": "cosine"},
        {"metric": "manhattan"},
        {"metric": "minkowski", "p": 3},
        {"metric": "mahalanobis", "VI": np.diag([1.0, 2, 3, 4])},
        {"metric": lambda a, b: abs(a - b).max()},
        {"sample_size": 1000},
    ],
    ids=lambda kwargs: "-".join(getattr(value, "__name__", str(value)[:12]) for value in kwargs.values()),
)
def test_silhouette_kwargs(kwargs):
    features, labels = blobs()
    features[[3, 4, 9]] = 0
    expected = sk.silhouette_score(features.numpy(), labels.numpy(), **kwargs)
    assert computed(silhouette(**kwargs), (features, labels)) == close_to(expected)


@pytest.mark.parametrize("kwargs", [{"working_memory": 0.05}, {"n_jobs": 2}])
def test_how_scikit_learn_splits_its_work_makes_no_difference(kwargs):
    for metric in "euclidean", "manhattan":
        split, whole = silhouette(metric=metric, **kwargs), silhouette(metric=metric)
        assert computed(split, blobs(301, 37)) == computed(whole, blobs(301, 37))


def distances_of_blobs():
    """Two samples are equal, and in different clusters."""
    features, labels = blobs(24)
    features[1] = features[0]
    return torch.cdist(features, features, p=1), labels


def test_precomputed_distances_may_come_in_any_order(ranks):
    output = distances_of_blobs()

    def job():
        own = [each.flip(0)[world().rank :: world().size] for each in output]
        return computed(silhouette(metric="precomputed"), own)

    whole = computed(silhouette(metric="precomputed"), output)
    assert whole == close_to(sk.silhouette_score(*output, metric="precomputed"))
    assert ranks.run(job) == [whole] * ranks.size


def test_precomputed_distances_of_some_of_the_samples():
    distances, labels = distances_of_blobs()
    expected = sk.silhouette_score(distances[1::2, 1::2], labels[1::2], metric="precomputed")
    assert computed(silhouette(metric="precomputed"), (distances[1::2], labels[1::2])) == close_to(expected)
    for bad in distances * (distances > 9), distances[:, :12], blobs(24)[0]:
        with pytest.raises(ValueError, match="by the place of its 0"):
            computed(silhouette(metric="precomputed"), (bad, labels))


@pytest.mark.parametrize("metric", ["jaccard", "euclidean", "manhattan"])
def test_features_may_be_booleans(metric):
    features, labels = blobs(features=9)
    expected = sk.silhouette_score((features > 0).numpy(), labels, metric=metric)
    assert computed(silhouette(metric=metric), (features > 0, labels)) == close_to(expected)


def test_all_ranks_draw_the_same_sample(ranks):
    features, labels = blobs()
    order = features[:, 0].argsort()
    expected = sk.silhouette_score(features[order], labels[order], sample_size=20, random_state=0)
    check_metric(lambda: silhouette(sample_size=20), blobs(), expected=close_to(expected), ranks=ranks)


def test_the_seed_decides_the_sample_and_a_generator_is_left_as_it_was():
    generator = np.random.RandomState(3)
    seeds = [None, 0, 1, generator, generator]
    a, b, c, d, e = (computed(silhouette(sample_size=20, random_state=seed), blobs()) for seed in seeds)
    assert a == b != c != d == e


@pytest.mark.ranks(min_size=2)
def test_ranks_must_agree_on_the_seed(ranks):
    def job():
        with pytest.raises(MismatchError, match="random_state"):
            computed(silhouette(sample_size=20, random_state=world().rank), blobs())

    ranks.run(job)


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ("cosine", TypeError, "must be a dict"),
        ({"sample_size": 2}, ValueError, "sample_size must be at least 3"),
        ({"sample_size": 9, "random_state": "1"}, TypeError, "random_state must be an integer"),
        ({"metric": "mahalanobis"}, UserWarning, "number of threads"),
    ],
)
def test_bad_kwargs(kwargs, error, message):
    with pytest.raises(error, match=message):
        SilhouetteScore(silhouette_kwargs=kwargs)


def test_the_private_hook_of_ignites_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="Own defines _silhouette_score"):
        type("Own", (SilhouetteScore,), {"_silhouette_score": lambda *_: 0})()


def test_only_the_silhouette_needs_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.metrics", None)
    assert computed(DaviesBouldinScore(), blobs()) > 0 < computed(CalinskiHarabaszScore(), blobs())
    with pytest.raises(ModuleNotFoundError, match="pip install scikit-learn"):
        SilhouetteScore()


@each_score
@pytest.mark.parametrize(("clusters", "message"), [(1, "all are in one"), (6, "a cluster of its own")])
def test_too_few_or_too_many_clusters_give_nan(kind, clusters, message):
    with pytest.warns(RuntimeWarning, match=f"{kind.__name__} is NaN.*{message}"):
        assert math.isnan(computed(kind(), blobs(6, clusters=clusters)))


@pytest.mark.ranks(min_size=2)
def test_a_rank_may_have_just_one_cluster(ranks):
    features, labels = blobs(clusters=ranks.size)

    def job():
        own = labels == world().rank
        scores = MetricGroup({kind.__name__: kind() for kind in REFERENCES})
        return computed(scores, {"features": features[own], "labels": labels[own]})

    expected = {kind.__name__: computed(kind(), (features, labels)) for kind in REFERENCES}
    assert ranks.run(job) == [expected] * ranks.size


def test_what_is_not_finite_and_no_samples_raise_on_all_ranks(ranks):
    last = ranks.size - 1

    def job():
        for side, value in (0, math.nan), (0, -math.inf), (1, math.nan):
            metric, output = DaviesBouldinScore(), [each.float() for each in blobs()]
            with pytest.raises(NotComputableError):
                metric.compute()
            output[side].view(-1)[7] = value
            if world().rank == last:
                metric.update(output)
            with pytest.raises(ValueError, match=f"NaN or an infinity: 1 on rank {last}"):
                metric.compute()

    ranks.run(job)


@each_score
def test_features_whose_squares_do_not_fit_are_refused(kind):
    features, labels = blobs()
    for unit in (2.0**-390, 2.0**390):
        assert computed(kind(), (features * unit, labels)) == computed(kind(), (features, labels))
    for unit in (1e-170, 1e170):
        with pytest.raises(ValueError, match="Scale them"):
            computed(kind(), (features * unit, labels))


def test_clusters_without_spread():
    output = torch.tensor([[0.1]] * 3 + [[0.7]] * 3, dtype=torch.float64), [0, 0, 0, 1, 1, 1]
    with pytest.warns(RuntimeWarning, match="1 by convention"):
        assert computed(CalinskiHarabaszScore(), output) == 1
    assert (computed(DaviesBouldinScore(), output), computed(SilhouetteScore(), output)) == (0, 1)


@pytest.mark.parametrize("size", [4, 6])
def test_clusters_with_one_centroid(size):
    output = np.array([[-1.0], [1], [-2], [2], [8], [9]])[:size], np.arange(size) // 2
    with pytest.warns(RuntimeWarning, match="same centroid"):
        assert computed(DaviesBouldinScore(), output) == close_to(sk.davies_bouldin_score(*output))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ((torch.zeros(3), torch.zeros(3)), r"shapes \(N, D\) and \(N,\)"),
        ((torch.zeros(3, 4), torch.zeros(3, 1)), "shapes"),
        ((torch.zeros(3, 4), torch.zeros(2)), "shapes"),
        ((torch.zeros(3, 0), torch.zeros(3)), "shapes"),
        (blobs(features=5), "4 features .* so far, but this batch has 5"),
        (blobs(dtype=torch.float32), "float64 .* so far"),
        ({"y_pred": torch.zeros(3, 4), "y": torch.zeros(3)}, "'features', 'labels'"),
    ],
)
def test_a_bad_batch_changes_nothing(output, message):
    before = computed(metric := CalinskiHarabaszScore(), blobs())
    with pytest.raises(ValueError, match=message):
        metric.update(output)
    assert metric.compute() == before


@each_score
def test_attached_it_takes_a_dict(kind):
    engine = Engine(lambda _, batch: dict(zip(("features", "labels"), batch, strict=True)))
    kind().attach(engine, "score")
    assert engine.run([blobs()]).metrics["score"] == computed(kind(), blobs())


def test_one_sample_has_no_score():
    with pytest.raises(TypeError, match="One sample has no result in this SilhouetteScore"):
        SilhouetteScore().per_sample(blobs())


@each_score
def test_it_goes_on_from_the_state_of_ignites(kind):
    features, labels = blobs()
    theirs, ours = getattr(ignite.metrics.clustering, kind.__name__)(), kind()
    ours.load_state_dict(theirs.state_dict())
    for part in slice(20), slice(20, 45):
        theirs.update((features[part], labels[part]))
    ours.load_state_dict(theirs.state_dict())
    assert computed(ours, (features[45:], labels[45:])) == computed(kind(), (features, labels))
    with pytest.raises(ValueError, match=f"No {kind.__name__} saved"):
        ours.load_state_dict(ignite.metrics.Accuracy().state_dict())
