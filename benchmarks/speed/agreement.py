"""A time counts only if the libraries give the same result."""

import torch


def check_agreement(row, results):
    """Takes each library's result, in the order of the row's uses."""
    ours = row.uses[0].result(results[0])
    for use, result in zip(row.uses[1:], results[1:], strict=True):
        if not use.unlike and not _agree(ours, theirs := use.result(result)):
            raise RuntimeError(f"{row}: instep gives {ours}, but {use.library} gives {theirs}")


def _agree(ours, theirs):
    """A peer may lack members of a group. It works in float32, which sets the tolerance."""
    if isinstance(theirs, dict):
        return all(_agree(ours[name], value) for name, value in theirs.items())
    a, b = (torch.as_tensor(result).double().cpu().flatten() for result in (ours, theirs))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-6)
