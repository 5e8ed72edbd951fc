"""How a checkpoint file reaches the ranks that resume from it."""

import errno
import io
import sys
import threading
from unittest import mock

import pytest
import torch
from ignite.engine import Engine

from instep.distributed import world
from instep.distributed.discovery import channel_of
from instep.handlers import Checkpoint
from instep.handlers.checkpoint.stores import zip_format
from instep.handlers.checkpoint.stores.base import Label
from instep.handlers.checkpoint.stores.folders import folder_at
from instep.handlers.checkpoint.stores.sending import read_on_all_ranks

from helpers import error_of, rise_in_memory

LABEL = Label("a.pt", "a.pt", 1, None, None, None, False)
MIB = 1 << 20


def write(folder, payload, record=None):
    with folder_at(folder).writing("a.pt") as file:
        zip_format.write(file, payload, LABEL, record, {})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_a_resume_holds_the_file_once(ranks, tmp_path):
    def job(value):
        model, trainer = torch.nn.Module(), Engine(lambda engine, batch: None)
        model.weight = torch.nn.Parameter(torch.full((256 * MIB // 4,), value))
        # Only the writer's folder has the file.
        Checkpoint({"trainer": trainer, "model": model}, tmp_path / str(world().rank), resume=True)
        return rise_in_memory(lambda: trainer.run([0])), model.weight.min().item()

    ranks.run(job, 1.0)
    for rise, weight in ranks.run(job, 0.0):
        assert weight == 1
        assert rise < 256 + 100


def test_tensors_that_span_blocks_arrive_whole(ranks, tmp_path):
    def state():
        long = torch.arange(5_000_001, dtype=torch.int32)
        return {"long": long, "view": long[7:9], "empty": torch.ones(0), "short": torch.arange(3.0)}

    def job():
        folder = folder_at(tmp_path if world().rank == world().size - 1 else tmp_path / "elsewhere")
        contents = read_on_all_ranks(folder, "a.pt", channel_of(None), world().size - 1, "a test")
        torch.testing.assert_close([contents.payload, contents.record], [state(), state()], rtol=0, atol=0)
        return contents.payload["view"].data_ptr() - contents.payload["long"].data_ptr()

    write(tmp_path, state(), state())
    assert ranks.run(job) == [7 * 4] * ranks.size


@pytest.mark.ranks(min_size=2, max_size=2)
def test_an_object_that_vanishes_while_it_is_sent_is_missing_on_all_ranks(ranks, tmp_path):
    class Vanishing(io.FileIO):
        def read(self, count):
            if 8 * MIB <= self.tell() < 16 * MIB:
                raise FileNotFoundError
            return super().read(count)

    def job():
        folder = mock.Mock(open=lambda name: Vanishing(tmp_path / name), locate=str)
        return error_of(read_on_all_ranks, folder, "a.pt", channel_of(None), 0, "a test"), world().barrier()

    write(tmp_path, torch.ones(20 * MIB // 4))
    assert ranks.run(job) == [("FileNotFoundError: a.pt was removed before it could be loaded", None)] * 2


def test_a_disk_that_fails_at_the_end_of_a_file_is_not_damage(tmp_path):
    class Failing(io.FileIO):
        def read(self, *count):
            if self.tell():
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*count)

    write(tmp_path, {})
    with pytest.raises(OSError, match="Input/output error"):
        zip_format.verify(mock.Mock(open=lambda name: Failing(tmp_path / name), locate=str), "a.pt")


def test_a_write_in_another_thread_leaves_torchs_checksum_option_alone(tmp_path):
    seen = []

    class Watching(io.BytesIO):
        def write(self, data):
            seen.append(torch.serialization.get_crc32_options())
            return super().write(data)

    def work():
        torch.serialization.set_crc32_options(False)
        try:
            zip_format.write(file, torch.ones(100), LABEL, None, {})
        finally:
            torch.serialization.set_crc32_options(True)

    file = Watching()
    (thread := threading.Thread(target=work)).start()
    thread.join()
    (tmp_path / "a.pt").write_bytes(file.getvalue().replace(b"\x80?", b"\x81?", 9))
    assert set(seen) == {False}
    with pytest.raises(ValueError, match="Bad CRC-32"):
        zip_format.verify(folder_at(tmp_path), "a.pt")
