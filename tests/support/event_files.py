"""Reads a log folder back with TensorBoard's own readers."""

import io
from pathlib import Path


def event_files(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def accumulated(folder):
    from tensorboard.backend.event_processing.event_accumulator import (
        STORE_EVERYTHING_SIZE_GUIDANCE,
        EventAccumulator,
    )

    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars(folder):
    """For each tag, its points as (step, value), in the order in which they were written."""
    events = accumulated(folder)
    points = {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    return {tag: each for tag, each in points.items() if each}


def steps(folder):
    return {tag: [step for step, _ in points] for tag, points in scalars(folder).items()}


def steps_on_the_server(folder):
    """The same, from the other reader, which ``tensorboard --load_fast=false`` uses."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    found = {tag: [each.step for each in events.Tensors(tag)] for tag in events.PluginTagToContent("scalars")}
    return {tag: each for tag, each in found.items() if each}


def images(folder):
    """For each tag, its last picture."""
    from PIL import Image

    events = accumulated(folder)
    return {
        tag: Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string))
        for tag in events.Tags()["images"]
    }
