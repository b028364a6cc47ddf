"""A projection onto the vocabulary with its cross-entropy, as two composites.

    head         the statistics of `softmax`, from a chunk of logits at a time
    head_loss    the total loss, whose forward pass has `head` compute the gradients too

`torch.compile` traces `calls` and `loss`, and with a split vocabulary `statistics` too. It would
take a device function for a kernel, so they call none.
"""
