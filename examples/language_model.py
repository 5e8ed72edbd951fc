"""Fine-tunes a Hugging Face language model on the lines of a text file.

    pip install transformers
    instep run -n 2 examples/language_model.py lines.txt runs/lines

Preempt it at any time. The same command goes on from that step, and ends with the same bits.
With --fsdp each rank holds and saves only its shard of the model and of the optimizer.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from instep.distributed import launch, parallelize, train_loader, world
from instep.handlers import Checkpoint, Every, Preemption, ProgressBar, TextLog

BATCH_SIZE, ACCUMULATION, EPOCHS = 8, 4, 3


class LengthBuckets:
    """Batches of lines with similar lengths, in random order. train_loader seeds it for each epoch."""

    def __init__(self, lengths):
        self.lengths = torch.tensor(lengths)

    def __len__(self):
        return len(self.lengths) // BATCH_SIZE

    def __iter__(self):
        chosen = torch.randperm(len(self.lengths))[: len(self) * BATCH_SIZE]
        batches = chosen[self.lengths[chosen].argsort(stable=True)].view(-1, BATCH_SIZE)
        return iter(batches[torch.randperm(len(self))].tolist())


def shard(model):
    mesh = init_device_mesh(world().device.type, (world().size,))
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in *blocks, model:
        fully_shard(module, mesh=mesh)


def train(text, folder, name, fsdp):
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    lines = tokenizer(Path(text).read_text("utf-8").splitlines(), truncation=True, max_length=256).input_ids
    lines = [tokens for tokens in lines if len(tokens) > 1]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = train_loader(lines, batch_sampler=LengthBuckets(list(map(len, lines))), collate_fn=collate)

    model = AutoModelForCausalLM.from_pretrained(name).train()
    if fsdp:
        shard(model)
        torch.manual_seed(world().rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    if not fsdp:
        model, optimizer = parallelize(model, optimizer, reproducible=True, seed=0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader) // ACCUMULATION)

    def step(engine, batch):
        updates = engine.state.iteration % ACCUMULATION == 0
        # FSDP reduces at every backward pass, since a checkpoint cannot save gradients that it holds back.
        with nullcontext() if updates or fsdp else model.no_sync():
            with torch.autocast(world().device.type, torch.bfloat16):
                loss = model(**batch).loss
            (loss / ACCUMULATION).backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return loss.item()

    trainer = Engine(step)
    state = {"trainer": trainer, "model": model, "optimizer": optimizer, "scheduler": scheduler}
    latest = Checkpoint(state, folder, resume=True)
    latest.attach(trainer, event=Events.ITERATION_COMPLETED(Every(minutes=30)))
    Preemption(latest, exit_code=75).attach(trainer)
    TextLog().attach(trainer)
    ProgressBar().attach(trainer)
    trainer.run(loader, max_epochs=EPOCHS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("folder")
    parser.add_argument("name", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--fsdp", action="store_true")
    options = parser.parse_args()
    launch(train, options.text, options.folder, options.name, options.fsdp)
