"""The right validation results for a model, from one process and without instep."""

from fractions import Fraction

import torch
from torch.nn.functional import cross_entropy, mse_loss


@torch.no_grad()
def validation_results(task, model, loader):
    """Sums are taken in fractions, so the results must match to the last bit."""
    model = getattr(model, "module", model).eval()
    features, targets = loader.dataset.tensors
    device = next(model.parameters()).device
    outputs = [model(batch.to(device)) for batch in features.split(loader.batch_size)]
    loss = cross_entropy if task == "digits" else mse_loss
    batches = zip(outputs, [batch.to(device) for batch in targets.split(loader.batch_size)], strict=True)
    losses = torch.cat([loss(output, target, reduction="none").cpu() for output, target in batches])
    totals = {"loss": sum(map(Fraction, losses.flatten().tolist()))}

    outputs = torch.cat([output.cpu() for output in outputs]).double()
    if task == "digits":
        totals["accuracy"] = Fraction((outputs.argmax(1) == targets).sum().item())
    else:
        terms = 2 * (targets - outputs) / (targets + outputs)
        totals["fractional bias"] = sum(map(Fraction, terms.flatten().tolist()))
    return {name: float(total / len(targets)) for name, total in totals.items()}
