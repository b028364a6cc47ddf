"""Qwix replaces `jax.lax.dot_general` while it runs a model, which cannot reach our matmuls."""

import importlib
import sys

_EFFECTS = ("rank", "weight_qtype", "act_qtype", "bwd_qtype")
"""The fields of a rule that add an adapter or quantize. A rule without any excludes a module."""


def check_no_qwix_rule(function_name: str, is_grouped: bool = False) -> None:
    """Raise ValueError if Qwix would change the matmuls of the module that is running.

    A rule may name any operation that stock could use: `ragged_dot` only if `is_grouped`.
    """
    if "qwix" not in sys.modules:
        return
    get_rule = importlib.import_module("qwix.pallas").get_current_rule
    for rule in map(get_rule, ["dot_general", "einsum", *["ragged_dot"] * is_grouped]):
        if rule is not None and any(getattr(rule, name, None) for name in _EFFECTS):
            raise ValueError(
                f"Qwix's {type(rule).__name__} with module_path={rule.module_path!r} matches the "
                f"module that calls {function_name}, whose matmuls Qwix can neither adapt nor "
                "quantize. Exclude that module from the rule, and add any adapter to the weight"
            )
