"""Fuse the MLPs, norms, residual sums, rotary embedding and experts of a `transformers` model.

`patching` walks the model with the list in `transforms`. For each class, `fusing` lets those
transforms match its code, and puts the result on a subclass, so that the stock class is unchanged.
Transforms are built from `analysis`, which reads source code, and `rewrite`, which edits it.
"""

from torchact.hf import _released as _released
from torchact.hf.patching import patch, unpatch
from torchact.hf.report import Report
from torchact.hf.rewrite.record import FusionRecord, record_fusions
from torchact.hf.trainer import patch_trainer

__all__ = ["FusionRecord", "Report", "patch", "patch_trainer", "record_fusions", "unpatch"]
