"""The contract's losses, in PyTorch's own float64 operations, which it also differentiates."""

import numpy as np
import torch


def _transform_logits(z, scale=1.0, softcap=None, temperature=1.0):
    is_masked, z = z.isneginf(), z.nan_to_num(neginf=0.0) * scale
    z = softcap * torch.tanh(z / softcap) if softcap else z
    return (z / temperature).masked_fill(is_masked, -torch.inf)


def loss(
    logits, labels, *, reduction="mean", ignore_index=-100, token_weights=None,
    label_smoothing=0.0, z_loss=0.0, **transform,
):  # fmt: skip
    z, is_counted = _transform_logits(logits, **transform), labels != ignore_index
    logsumexp, at_label = z.logsumexp(-1), z.gather(-1, (labels * is_counted)[..., None])[..., 0]
    mean = z.nan_to_num(neginf=0.0).sum(-1) / z.isfinite().sum(-1)
    losses = (
        logsumexp
        - (1 - label_smoothing) * at_label
        - label_smoothing * mean
        + z_loss * logsumexp**2
    )
    weights = is_counted * (1.0 if token_weights is None else token_weights)
    losses = torch.where(is_counted, losses, 0.0) * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def log_probs(logits, labels, *, ignore_index=-100, **transform):
    z, indices = _transform_logits(logits, **transform), labels.reshape(*logits.shape[:-1], -1)
    all_log_probs, is_counted = z.log_softmax(-1), indices != ignore_index
    at_labels = torch.where(is_counted, all_log_probs.gather(-1, indices * is_counted), 0.0)
    entropy = -(all_log_probs.exp() * all_log_probs.nan_to_num(neginf=0.0)).sum(-1)
    per_token = [torch.where(is_counted.any(-1), a, 0.0) for a in (z.logsumexp(-1), entropy)]
    return at_labels.reshape(labels.shape), *per_token


def vjp(function, arrays, dy):
    """The result of `function(arrays)`, and the gradient of each of the named `arrays`."""
    leaves = {n: torch.tensor(a.astype(np.float64), requires_grad=True) for n, a in arrays.items()}
    y = function(leaves)
    is_tuple = isinstance(y, tuple)
    cotangents = [torch.tensor(np.asarray(d, np.float64)) for d in (dy if is_tuple else [dy])]
    gradients = torch.autograd.grad(y, list(leaves.values()), cotangents)
    y = tuple(value.detach().numpy() for value in y) if is_tuple else y.detach().numpy()
    return y, {name: g.numpy() for name, g in zip(leaves, gradients, strict=True)}
