"""The example, as a user runs it, on a tiny GPT-2 that the test makes.

Run as a script, this file is the example with a record of its batches and a signal at a chosen step.
"""

import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from instep.distributed import world

from forking import forking

EXAMPLE = Path(__file__).parents[1] / "examples" / "language_model.py"
WORDS = [f"word{index}" for index in range(30)]
# The example's batch has 8 lines, an update takes 4 batches, and there are 3 epochs.
MID_ACCUMULATION = 6

pytestmark = pytest.mark.slow


def save_tiny_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<|endoftext|>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<|endoftext|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder)
    return model.state_dict()


def save_lines(path, count):
    draw = random.Random(0)
    path.write_text("\n".join(" ".join(draw.choices(WORDS, k=draw.randint(2, 20))) for _ in range(count)))


def start(script, folder, *options, ranks=2, forks=True, **environ):
    instep = [*forking("transformers.models.gpt2.modeling_gpt2"), "instep"] if forks else ["-m", "instep.cli"]
    command = [sys.executable, *instep, "run", "--backend", "gloo", "-n", str(ranks), script]
    command += [folder.with_name("lines.txt"), folder, folder.with_name("model"), *options]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | environ
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environ)


def assert_ends(job, status, shown=b""):
    shown += job.communicate(timeout=300)[0]
    assert job.returncode == status, shown.decode()
    assert b"UserWarning" not in shown, shown.decode()
    assert shown.count(b"Stopped by Preemption at" if status else b"Finished at epoch 3") == 1


def assert_same_trained_weights(resumed, undisturbed, untrained):
    assert resumed.keys() == undisturbed.keys()
    assert all(torch.equal(resumed[name], undisturbed[name]) for name in resumed)
    assert not torch.equal(resumed["lm_head.weight"], untrained["lm_head.weight"])


def test_preempted_and_run_again_it_ends_with_the_same_bits(tmp_path):
    untrained = save_tiny_model(tmp_path / "model")
    save_lines(tmp_path / "lines.txt", 1000)

    def run(folder, is_preempted=False):
        with start(EXAMPLE, tmp_path / folder, forks=not is_preempted) as job:
            # TextLog prints a line at the end of each epoch.
            shown = b""
            while is_preempted and b"Epoch" not in shown and job.poll() is None:
                shown += os.read(job.stdout.fileno(), 4096)
            if is_preempted:
                job.send_signal(signal.SIGTERM)
            assert_ends(job, 75 if is_preempted else 0, shown)
        (file,) = (tmp_path / folder).glob("*.pt")
        return torch.load(file, weights_only=True)

    assert 0 < run("stopped", is_preempted=True)["trainer"]["iteration"] < 3 * 1000 // 8
    assert_same_trained_weights(run("stopped")["model"], run("undisturbed")["model"], untrained)


def test_with_fsdp_it_resumes_on_2_ranks_to_the_same_bits_and_on_3_with_the_same_samples(tmp_path):
    untrained = save_tiny_model(tmp_path / "model")
    save_lines(tmp_path / "lines.txt", 80)

    def run(folder, ranks=2, stop_at=0):
        with start(__file__, tmp_path / folder, "--fsdp", ranks=ranks, STOP_AT=str(stop_at)) as job:
            assert_ends(job, 75 if stop_at else 0)

    def weights(folder):
        (checkpoint,) = (tmp_path / folder).glob("*.pt")
        dcp_to_torch_save(checkpoint, tmp_path / "whole")
        return torch.load(tmp_path / "whole", weights_only=True)["model"]

    run("on 2", stop_at=MID_ACCUMULATION)
    assert len(list((tmp_path / "on 2" / f"checkpoint_{MID_ACCUMULATION}.pt").glob("*.distcp"))) == 2
    shutil.copytree(tmp_path / "on 2", tmp_path / "on 3")
    run("on 2")
    run("on 3", ranks=3)
    run("undisturbed")

    assert_same_trained_weights(weights("on 2"), weights("undisturbed"), untrained)
    right = global_batches(tmp_path / "undisturbed")
    assert [len(lines) for lines in right.values()] == [8] * 30
    assert global_batches(tmp_path / "on 2") == global_batches(tmp_path / "on 3") == right


def global_batches(folder):
    """The lines that all runs in the folder trained on at each step."""
    batches = defaultdict(list)
    for record in folder.glob("batches-*.jsonl"):
        for step, lines in map(json.loads, record.read_text().splitlines()):
            batches[step] += lines
    return {step: sorted(lines) for step, lines in batches.items()}


def run_the_example_under_watch(folder, stop_at):
    def before_step(trainer):
        step, batch = trainer.state.iteration, trainer.state.batch
        with (folder / f"batches-{world().rank}.jsonl").open("a") as record:
            print(
                json.dumps([step, [labels[labels >= 0].tolist() for labels in batch["labels"]]]), file=record
            )
        if step <= stop_at:
            # Ranks look for a signal about every half second, so at this pace they do at every step.
            time.sleep(0.6)
        if step == stop_at and world().rank == 1:
            signal.raise_signal(signal.SIGTERM)

    def build_watched(engine, step, build=Engine.__init__):
        build(engine, step)
        engine.add_event_handler(Events.ITERATION_STARTED, before_step)

    Engine.__init__ = build_watched
    runpy.run_path(str(EXAMPLE), run_name="__main__")


if __name__ == "__main__":
    run_the_example_under_watch(Path(sys.argv[2]), int(os.environ["STOP_AT"]))
