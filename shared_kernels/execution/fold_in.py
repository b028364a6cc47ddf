"""`fold_in` for a key in device memory: one launch in place of a hundred tensor operations."""

from __future__ import annotations

from shared_kernels.base.views import View
from shared_kernels.execution.launch import Launch, Plan
from shared_kernels.math.jit import kernel, tl
from shared_kernels.random.keys import fold_words


@kernel("")
def twinact_fold_in(key, n, folded, WORDS: tl.constexpr):
    w0, w1 = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    w0, w1 = fold_words(w0.to(tl.int64), w1.to(tl.int64), tl.load(n).to(tl.uint32).to(tl.int64))
    i = tl.arange(0, WORDS)
    tl.store(folded + i, tl.where(i == 0, w0, tl.where(i == 1, w1, tl.load(key + i))))


def plan_fold_in(words: int) -> Plan:
    """Return the plan that folds the counter `n` into a `key` of `words` 32-bit words."""
    launch = Launch(twinact_fold_in, (1, 1, 1), 1, {}, {"folded": "folded"}, {"WORDS": words})
    return Plan([launch], {"folded": View((words,), "int32")})
