"""Reads a log folder back with TensorBoard's own readers."""

import io
import subprocess
import tempfile
import time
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


def steps_in_the_default_loader(folder, is_complete):
    """The same for scalars and images, from TensorBoard's data server on loopback, once it has read all."""
    import grpc
    import tensorboard_data_server
    from tensorboard.context import RequestContext
    from tensorboard.data.grpc_provider import GrpcDataProvider, make_stub

    def read(provider):
        where = {"experiment_id": "", "downsample": 1000}
        runs = [
            *provider.read_scalars(RequestContext(), plugin_name="scalars", **where).values(),
            *provider.read_blob_sequences(RequestContext(), plugin_name="images", **where).values(),
        ]
        return {tag: [each.step for each in points] for run in runs for tag, points in run.items() if points}

    with tempfile.NamedTemporaryFile("r") as port_file:
        options = [f"--logdir={folder}", "--host=127.0.0.1", "--port=0", f"--port-file={port_file.name}"]
        with subprocess.Popen([tensorboard_data_server.server_binary(), *options]) as server:
            try:
                end, found = time.monotonic() + 30, {}
                while not is_complete(found) and time.monotonic() < end:
                    time.sleep(0.05)
                    if (port := Path(port_file.name).read_text()).endswith("\n"):
                        address = f"127.0.0.1:{int(port)}"
                        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                            found = read(GrpcDataProvider(address, make_stub(channel)))
                return found
            finally:
                server.kill()


def images(folder):
    """For each tag, its last picture."""
    from PIL import Image

    events = accumulated(folder)
    return {
        tag: Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string))
        for tag in events.Tags()["images"]
    }
