"""MONAI's transforms are seeded and collated as by its own loader. MONAI is imported where it is used."""

import pytest
import torch
from torch.utils.data import Subset
from torch.utils.data._utils.collate import default_collate_fn_map

from instep.distributed import eval_loader, train_loader

from helpers import forked

pytestmark = pytest.mark.ranks(backends=["gloo"], max_size=2)


def noisy_images():
    from monai.data import Dataset
    from monai.transforms import Compose, RandGaussianNoised

    images = [{"image": torch.zeros(1, 2, 2)} for _ in range(8)]
    return Dataset(images, Compose([RandGaussianNoised("image", prob=1.0)]))


def draws(batches):
    return [value for batch in batches for value in batch["image"][:, 0, 0, 0].tolist()]


@pytest.mark.parametrize("options", [{}, forked(2), forked(2, persistent_workers=True)])
def test_every_sample_gets_a_draw_of_its_own_however_it_is_loaded(ranks, options):
    def job(options):
        loader = train_loader(Subset(noisy_images(), range(8)), 4, **options)
        return [value for _ in range(3) for value in draws(loader)]

    by_rank = ranks.run(job, options)
    assert len({value for values in by_rank for value in values}) == 24
    assert by_rank == ranks.run(job, {})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_draws_repeat_after_a_resume(ranks, workers, is_stream):
    def build():
        from monai.data import IterableDataset

        data = noisy_images()
        return train_loader(
            IterableDataset(data.data, data.transform) if is_stream else data, 2, **forked(workers)
        )

    def job():
        loader, resumed = build(), build()
        draws(loader)
        next(batches := iter(loader))
        resumed.load_state_dict(loader.state_dict())
        rest = draws(batches)
        return len(set(rest)), draws(resumed) == rest

    assert ranks.run(job) == [(6 // ranks.size, True)] * ranks.size


def test_an_evaluation_draws_alike_at_any_world_size(ranks):
    def job():
        return draws(eval_loader(noisy_images(), 2))

    assert sorted(value for values in ranks.run(job) for value in values) == sorted(job())


@pytest.mark.parametrize("loader", [train_loader, eval_loader])
def test_several_crops_of_each_image_make_one_batch(ranks, loader):
    def job():
        from monai.data import Dataset
        from monai.transforms import RandSpatialCropSamplesd

        images = [{"image": torch.zeros(1, 8, 8)} for _ in range(4)]
        crops = RandSpatialCropSamplesd("image", (4, 4), num_samples=3, random_size=False)
        return tuple(next(iter(loader(Dataset(images, crops), 2)))["image"].shape)

    images = 2 // ranks.size if loader is train_loader else 2
    assert ranks.run(job) == [(3 * images, 1, 4, 4)] * ranks.size


class Pairs(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [self.transform(torch.zeros(1, 2)), torch.ones(1, 2)]


@pytest.mark.parametrize("uses_monai", [False, True])
def test_another_data_sets_lists_stay_inputs_and_targets(uses_monai):
    from monai.transforms import RandFlip

    inputs, targets = next(iter(train_loader(Pairs(RandFlip() if uses_monai else torch.abs), 2)))
    assert (inputs.tolist(), targets.tolist()) == ([[[0, 0]]] * 2, [[[1, 1]]] * 2)


@pytest.mark.parametrize("loader", [train_loader, eval_loader])
@pytest.mark.parametrize("holds_a_transform", [False, True])
@pytest.mark.parametrize("build", [lambda x: {0: x}, lambda x: [x, 1], lambda x: (x, 1)])
def test_each_image_keeps_its_own_metadata(loader, holds_a_transform, build, monkeypatch):
    from monai.data import MetaTensor
    from monai.transforms import Identity

    # MONAI's first collation teaches torch's for good, which would hide the fault.
    monkeypatch.delitem(default_collate_fn_map, MetaTensor, raising=False)
    data = Subset([build(MetaTensor(torch.full((1, 2), i), meta={"number": i})) for i in range(3)], range(3))
    data.transform = Identity() if holds_a_transform else None
    images = next(iter(loader(data, 3)))[0]
    assert images.meta["number"].tolist() == images.as_tensor()[:, 0, 0].tolist()
    assert images.affine.shape == (3, 4, 4)
