"""Users, each with a score for every item."""

from functools import partial
from itertools import count

import data
import torch
import torcheval.metrics as te
import torchmetrics.retrieval as tm
from libraries import namesakes, peer
from row import LARGE, SMALL, Row, by


def rows(device):
    for size, shape, updates in (SMALL, (32, 100), 100), (LARGE, (256, 1000), 8):
        hit_rates = [
            *namesakes("HitRate", device, top_k=[10]),
            peer(tm.RetrievalHitRate(top_k=10), device, arguments=_as_queries(torch.Tensor.bool)),
            peer(te.HitRate(k=10), device, arguments=_with_the_items_index, result=torch.mean),
        ]
        gains = [
            *namesakes("NDCG", device, top_k=[10]),
            peer(
                tm.RetrievalNormalizedDCG(top_k=10),
                device,
                arguments=_as_queries(lambda grades: 2**grades - 1),
            ),
        ]
        work = f"top 10, {by(*shape)}"
        yield Row("HitRate", work, size, partial(data.one_relevant_item, *shape), hit_rates, updates)
        yield Row("NDCG", work, size, partial(data.graded_items, *shape), gains, updates)


def _with_the_items_index(batch):
    return batch[0], batch[1].argmax(1)


def _as_queries(targets_of):
    """torchmetrics needs a number for each user."""
    batches = count()

    def arguments(batch):
        scores, relevance = batch
        users = torch.arange(len(scores), device=scores.device) + next(batches) * len(scores)
        return scores, targets_of(relevance), users[:, None].expand_as(scores).contiguous()

    return arguments
