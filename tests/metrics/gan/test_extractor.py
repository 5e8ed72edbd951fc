"""What FID and InceptionScore do with their network."""

import copy
import pickle
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import ignite.metrics
import pytest
import torch
from torch import nn

import instep.metrics
from instep.metrics import BySlice

from catalogue import seeded

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("name", ["FID", "InceptionScore"])]

GENERATED, REAL = torch.randn(2, 12, 3, 2, 2, generator=seeded(0))


def build(name, *arguments, package=instep.metrics):
    return getattr(package, name)(*arguments)


def network(*further):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(12, 4), *further, nn.Softmax(1))


def output_for(name, generated=GENERATED, real=REAL):
    return (generated, real) if name == "FID" else generated


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def assert_same_samples(metric, other):
    own, theirs = metric.state_dict(), other.state_dict()
    assert own.keys() == theirs.keys()
    assert own["content"]["gathered"] == theirs["content"]["gathered"] == {}
    torch.testing.assert_close(own["content"]["tables"], theirs["content"]["tables"], rtol=0, atol=0)


def test_it_runs_with_the_weights_that_it_has_at_update(name):
    model, features = network(), []
    metric = build(name, 4, model)
    for _ in range(3):
        metric.update(output_for(name))
        features.append(output_for(name, model(GENERATED), model(REAL)))
        model[1].weight.data *= 2
    assert metric.compute() == computed(build(name, 4), *features)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout(0.1)], ids=["BatchNorm", "Dropout"])
def test_layers_that_still_train_are_told_of(name, layer):
    metric = build(name, 4, model := network(copy.deepcopy(layer), nn.Dropout(0)))
    with pytest.warns(UserWarning, match=rf"feature_extractor of {name} .* training mode.*eval\(\)"):
        metric.update(output_for(name))
    model[2].eval()
    metric.update(output_for(name))


@pytest.mark.parametrize("is_training", [True, False])
def test_it_is_run_and_left_as_ignite_does(name, is_training):
    ours, theirs = (network(nn.BatchNorm1d(4)).train(is_training) for _ in range(2))
    had_gradients = []
    ours.register_forward_hook(lambda *call: had_gradients.append(call[2].requires_grad))
    output = output_for(name, GENERATED.clone().requires_grad_())
    expected = computed(build(name, 4, theirs, package=ignite.metrics), output)
    with pytest.warns(UserWarning, match="training mode") if is_training else nullcontext():
        assert computed(build(name, 4, ours), output) == pytest.approx(expected, rel=1e-6)
    assert set(had_gradients) == {False}
    assert {each.training for each in ours.modules()} == {is_training}
    assert all(map(torch.equal, ours.state_dict().values(), theirs.state_dict().values()))


def test_it_and_the_images_go_to_the_device(name):
    model, devices = network(), set()
    model.register_forward_pre_hook(lambda _, images: devices.add(images[0].device.type))
    getattr(instep.metrics, name)(4, model, device="meta").update(output_for(name))
    assert devices == {model[1].weight.device.type} == {"meta"}


def test_it_is_not_in_the_saved_state(name):
    model = network()
    with_it, without = build(name, 4, model), build(name, 4)
    with_it.update(output_for(name))
    without.update(output_for(name, model(GENERATED), model(REAL)))
    assert_same_samples(with_it, without)
    (resumed := build(name, 4)).load_state_dict(with_it.state_dict())
    assert resumed.compute() == with_it.compute()


def test_slices_and_copies_share_it(name):
    model, ran = network(), set()
    model.register_forward_hook(lambda module, *_: ran.add(id(module)))
    metric = build(name, 4, model)
    by_site = BySlice(metric, "site")
    by_site.update({"y_pred": GENERATED, "y": REAL, "site": [0] * 6 + [1] * 6})
    expected = computed(copy.copy(metric), output_for(name, GENERATED[:6], REAL[:6]))
    assert by_site.compute()[0] == pytest.approx(expected, rel=1e-5)
    assert ran == {id(model)}


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_goes_on_by_itself(name, duplicate):
    metric, output = build(name, 4, network()), output_for(name)
    metric.update(output)
    twin, once = duplicate(metric), metric.compute()
    assert computed(twin, output) == computed(build(name, 4, network()), output, output)
    assert metric.compute() == once


def test_a_subclass_may_prepare_the_images(name):
    class Halved(getattr(instep.metrics, name)):
        def _extract_features(self, inputs):
            return super()._extract_features(inputs / 2)

    class Doubled(Halved):
        def update(self, output):
            super().update(output_for(name, *(2 * each for each in output)))

    expected = computed(build(name, 4, network()), output_for(name))
    assert computed(Doubled(4, network()), (GENERATED, REAL)) == expected


def test_an_empty_batch_does_not_reach_it(name):
    metric = build(name, 4, network(nn.BatchNorm1d(4)))
    metric._feature_extractor.register_forward_pre_hook(lambda _, images: images[0].max())
    metric.update(output_for(name, GENERATED[:0], REAL[:0]))
    assert "count:Count" not in metric.state_dict()["content"]["tables"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None, nn.Flatten()), ValueError, "num_features must be provided"),
        ((0,), ValueError, "num_features must be at least 1"),
        ((4.5,), TypeError, "num_features must be an integer"),
        ((4, abs), TypeError, "must be of type torch.nn.Module"),
        ((4,), ValueError, r"must be a tensor of dim 2, got \(12, 3, 2, 2\)"),
        ((4, nn.Flatten()), ValueError, r"should be 4, got \(12, 12\)"),
        ((4, nn.MaxPool2d(2, return_indices=True)), TypeError, "must return a tensor, got tuple"),
    ],
)
def test_bad_arguments_and_features(name, arguments, error, message):
    with pytest.raises(error, match=message):
        build(name, *arguments).update(output_for(name))


def test_the_default_names_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ModuleNotFoundError, match=f"{name} without a .* Run: pip install torchvision"):
        build(name)


def test_the_default_is_ignites(name, monkeypatch):
    """torchvision is a stand-in here, with a small network in the place of Inception."""
    built = []

    def inception_v3(weights):
        built.append(model := network()[:1])
        model.add_module("fc", nn.Linear(12, 1000))
        model.fc.weight.data = torch.randn(1000, 12, generator=seeded(1))
        nn.init.zeros_(model.fc.bias)
        return model

    torchvision = ModuleType("torchvision")
    torchvision.__version__ = "0.24.0"
    torchvision.models = SimpleNamespace(
        inception_v3=inception_v3, Inception_V3_Weights=SimpleNamespace(DEFAULT="ImageNet")
    )
    monkeypatch.setitem(sys.modules, "torchvision", torchvision)
    metric, (model,) = build(name), built
    assert not model.training
    metric.update(output_for(name))
    (plain := build(name, 1000)).update(output_for(name, model(GENERATED), model(REAL)))
    assert_same_samples(metric, plain)
