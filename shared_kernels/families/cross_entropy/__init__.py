"""Cross-entropy, as three operations.

    label_check  labels → the same labels, or an error if one is outside the vocabulary
    softmax      logits → a few statistics for each token, such as its log-sum-exp
    token_loss   those statistics → each token's loss, or their total

The statistics are an intermediate result because those of a vocabulary's shards can be merged, and
because log-probabilities and entropy then need no other kernel.

`torch.compile` traces `calls`, and with a split vocabulary `vocab_parallel` too. It would
mistake a device function for a kernel, so those two modules call none.
"""
