"""The Hugging Face recipe on 2 ranks, with a tiny model in a folder that has the real one's name."""

import csv
import re
import runpy

import pytest
import torch

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/hugging-face.md"


def save_tiny_classifier(folder, texts):
    """Returns what it gives for each text alone, with no padding."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import DistilBertConfig, DistilBertForSequenceClassification, PreTrainedTokenizerFast

    words = ["[PAD]", *sorted({word for text in texts for word in text.split()})]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"pad_token": "[PAD]", "model_max_length": 32}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    model = DistilBertForSequenceClassification(DistilBertConfig(**sizes, initializer_range=0.5)).eval()
    with torch.no_grad():

        def logits():
            return torch.cat([model(torch.tensor([tokenizer.encode(text).ids])).logits for text in texts])

        # So that it predicts both classes.
        model.classifier.bias -= logits().mean(0)
        model.save_pretrained(folder)
        return logits()


def without_results(text):
    return re.sub(r"\d\.\d+", "result", text)


@pytest.mark.slow
def test_it_reports_what_the_model_gives_for_each_review_alone(tmp_path):
    recipe = runpy.run_path(str(script_of(PAGE, tmp_path / "reviews.py")))
    texts, topics, labels = zip(*recipe["REVIEWS"], strict=True)
    positive = save_tiny_classifier(tmp_path / recipe["NAME"], texts).softmax(1)[:, 1]
    assert (positive - 0.5).abs().min() > 1e-3
    is_right = ((positive > 0.5) == torch.tensor(labels)).tolist()
    assert 0 < sum(is_right) < len(texts)

    (commands,), (shown,) = blocks(PAGE, "sh"), blocks(PAGE, "text")
    program, run, *arguments = commands.splitlines()[-1].split()
    command = ["-m", f"{program}.cli", run, "--backend", "gloo", *arguments]
    printed = run_python(*command, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})

    # The page shows the results of the real model.
    assert without_results(printed) == without_results(shown)
    by_topic = [
        [right for right, its_topic in zip(is_right, topics, strict=True) if its_topic == topic]
        for topic in sorted(set(topics))
    ]
    expected = [f"{sum(each) / len(each):#.4g}" for each in (is_right, *by_topic)]
    assert re.findall(r"\d\.\d+", printed) == expected

    with (tmp_path / "reviews.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [(int(row["index"]), row["text"]) for row in rows] == list(enumerate(texts))
    torch.testing.assert_close(torch.tensor([float(row["positive"]) for row in rows]), positive)
