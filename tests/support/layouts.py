"""The memory layouts that tests give their input tensors."""

import torch

LAYOUTS = ["dense", "shifted", "even rows", "odd rows", "stepped", "transposed"]


def copy_with_layout(tensor, layout):
    """The values of `tensor` in `layout`, one of `LAYOUTS`. Any padding is NaN."""
    if layout == "dense" or tensor.ndim == 0:
        return tensor
    *leading, width = tensor.shape
    if layout == "transposed":
        return tensor.movedim(-1, 0).contiguous().movedim(0, -1)
    if layout == "shifted":
        return tensor.new_full((tensor.numel() + 1,), torch.nan)[1:].view_as(tensor).copy_(tensor)
    padded = tensor.new_full((*leading, 2 * width + (3 if layout == "odd rows" else 16)), torch.nan)
    return (
        padded[..., : 2 * width : 2]
        if layout == "stepped"
        else padded[..., 1 if layout == "odd rows" else 0 :][..., :width]
    ).copy_(tensor)
