"""The example, as a user runs it, on a tiny GPT-2 that the test makes."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "language_model.py"
WORDS = [f"word{index}" for index in range(30)]
LINES = 1000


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


@pytest.mark.slow
def test_preempted_and_run_again_it_ends_with_the_same_bits(tmp_path):
    untrained, draw = save_tiny_model(tmp_path / "model"), random.Random(0)
    lines = (" ".join(draw.choices(WORDS, k=draw.randint(2, 20))) for _ in range(LINES))
    (tmp_path / "lines.txt").write_text("\n".join(lines))

    def run(folder, is_preempted=False):
        command = [sys.executable, "-m", "instep.cli", "run", "--backend", "gloo", "-n", "2", EXAMPLE]
        command += [tmp_path / name for name in ("lines.txt", folder, "model")]
        environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=environ) as job:
            # Without a terminal, the progress bar prints a line at the end of each epoch.
            shown = b""
            while is_preempted and b"Epoch" not in shown and job.poll() is None:
                shown += os.read(job.stderr.fileno(), 4096)
            if is_preempted:
                job.send_signal(signal.SIGTERM)
            shown += job.communicate(timeout=300)[1]
        assert job.returncode == (75 if is_preempted else 0), shown.decode()
        assert b"UserWarning" not in shown, shown.decode()
        (file,) = (tmp_path / folder).glob("*.pt")
        return torch.load(file, weights_only=True)

    assert 0 < run("stopped", is_preempted=True)["trainer"]["iteration"] < 3 * LINES // 8
    resumed, undisturbed = run("stopped")["model"], run("undisturbed")["model"]
    assert resumed.keys() == undisturbed.keys()
    assert all(torch.equal(resumed[name], undisturbed[name]) for name in resumed)
    assert not torch.equal(resumed["lm_head.weight"], untrained["lm_head.weight"])
