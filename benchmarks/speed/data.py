"""Each function draws one batch, in which the predictions are better than chance."""

import torch


def scores(size, classes, *extent):
    labels = torch.randint(classes, (size, *extent))
    lead = torch.full((size, 1, *extent), 2.0)
    return torch.randn(size, classes, *extent).scatter_add_(1, labels[:, None], lead), labels


def labels(classes, *shape):
    targets = torch.randint(classes, shape)
    return torch.where(torch.rand(shape) < 0.7, targets, torch.randint(classes, shape)), targets


def probabilities(size):
    targets = torch.randint(2, (size,))
    return torch.sigmoid(torch.randn(size) + targets), targets


def values(*shape):
    targets = 2 + torch.rand(shape)
    return targets + 0.01 + 0.3 * torch.rand(shape), targets


def vectors(*shape):
    targets = torch.randn(shape)
    return targets + 0.5 * torch.randn(shape), targets


def images(*shape):
    targets = torch.rand(shape)
    return (targets + 0.1 * torch.randn(shape)).clamp_(0, 1), targets


def one_relevant_item(users, items):
    predicted, chosen = scores(users, items)
    return predicted.sigmoid(), torch.nn.functional.one_hot(chosen, items).float()


def graded_items(users, items):
    grades = torch.randint(1, 4, (users, items)) * (torch.rand(users, items) < 5 / items)
    grades[:, 0] = 1
    return (torch.randn(users, items) + grades).sigmoid(), grades.float()


def texts(size, words):
    """Candidates, and one reference for each. Words follow Zipf's law, and lengths vary by a quarter."""
    shares = 1 / torch.arange(1.0, 10_001)

    def draw(count):
        return [f"w{word}" for word in torch.multinomial(shares, count, replacement=True).tolist()]

    def edited(text):
        edits = zip(text, draw(len(text)), torch.rand(len(text)).tolist(), strict=True)
        return [word if chance > 0.25 else other for word, other, chance in edits if chance > 0.05]

    references = [draw(count) for count in torch.randint(words * 3 // 4, words * 5 // 4, (size,)).tolist()]
    return [edited(text) for text in references], [[text] for text in references]


def transcripts(size, words):
    candidates, references = texts(size, words)
    return [" ".join(text) for text in candidates], [" ".join(text) for (text,) in references]
