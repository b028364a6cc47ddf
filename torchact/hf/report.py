"""What `patch` did, and why it left the rest."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field


@dataclass
class Report:
    """What `hf.patch` did, by module name. Printing it groups the modules by class.

    The name of the model itself is "".

    Example:
        >>> import torchact, transformers
        >>> config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2)
        >>> report = torchact.hf.patch(transformers.GPT2LMHeadModel(config))
        >>> report.changed["transformer.h.0.mlp"], report.left
        ('GPT2MLP', {})
    """

    changed: dict[str, str] = field(default_factory=dict)
    """The class of each module that is fused."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each module that might have been fused is not, or is only in part."""
    kinds: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The kinds of fusion in each changed module, named like the keywords of `patch`."""
    _classes: dict[str, str] = field(default_factory=dict, repr=False)
    _notes: list[str] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        lines = [f"fused {len(self.changed)} modules, left {len(self.left)}"]
        fused = {name: ", ".join(kinds) for name, kinds in self.kinds.items()}
        for verb, notes in (("fused", fused), ("left", self.left)):
            counts = collections.Counter((self._classes[name], notes[name]) for name in notes)
            lines += [f"  {verb} {n} × {kind}: {note}" for (kind, note), n in counts.items()]
        return "\n".join([*lines, *self._notes])
