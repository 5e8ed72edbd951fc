import torch
from sklearn import metrics as sk

from catalogue import Row, seeded


def blobs():
    labels = torch.randint(3, (41,), generator=seeded(1))
    return torch.randn(41, 5, generator=seeded(2)) + 2 * labels[:, None], labels * 7 - 1


def silhouette(metric):
    return Row(
        "SilhouetteScore",
        metric,
        lambda m: m.clustering.SilhouetteScore(silhouette_kwargs={"metric": metric}),
        blobs,
        lambda features, labels: sk.silhouette_score(features, labels, metric=metric),
        splits=metric == "euclidean",
        **TRAITS,
    )


# scikit-learn takes no weights for these, and a single sample is no clustering.
TRAITS = {"takes_weights": False, "has_sample_results": False}
ROWS = [
    *map(silhouette, ["euclidean", "cosine"]),
    Row(
        "DaviesBouldinScore",
        "",
        lambda m: m.clustering.DaviesBouldinScore(),
        blobs,
        sk.davies_bouldin_score,
        **TRAITS,
    ),
    Row(
        "CalinskiHarabaszScore",
        "",
        lambda m: m.clustering.CalinskiHarabaszScore(),
        blobs,
        sk.calinski_harabasz_score,
        **TRAITS,
    ),
]
