"""From the Python-valued arguments of a public function to a `Call`."""

from typing import Any

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.base.scalars import REQUIRED, check_eps, check_number, check_size
from shared_kernels.families.rotary.declaration import ROTARY, can_broadcast, check_broadcast
from shared_kernels.families.rotary.options import Options


def rope_call(pairs: Any) -> Call:
    """Check `pairs`, and return the `Call` that rotates `x`."""
    return Call(ROTARY, Options(_is_interleaved(pairs)))


def norm_rope_call(pairs: Any, eps: Any, weight_offset: Any) -> Call:
    """Check the keywords, and return the `Call` that rotates the RMSNorm of `x`."""
    offset = check_number("weight_offset", weight_offset)
    return Call(ROTARY, Options(_is_interleaved(pairs), True, check_eps(eps), offset))


def _is_interleaved(pairs: Any) -> bool:
    if isinstance(pairs, str) and pairs in ("halves", "interleaved"):
        return pairs == "interleaved"
    raise (TypeError if pairs is REQUIRED else ValueError)(
        f"pairs is {pairs!r}; it must be 'halves' (column i with i + R/2, as in Llama) "
        "or 'interleaved' (2i with 2i + 1, as in GPT-J)"
    )


def name_arrays(
    call: Call, x: Any, cos: Any, sin: Any, rotary_dim: Any, weight: Any = None
) -> Arrays:
    """Return the arrays of `call` by name, with one entry of `cos` and `sin` per rotated column.

    The kernels support three runs of axes along which the tables are broadcast or not. Tables that
    alternate more often, which takes at least four leading axes, are expanded.
    """
    if rotary_dim is not None:
        rotary_dim = check_size("rotary_dim", rotary_dim)
    if all(getattr(array, "ndim", 0) for array in (x, cos, sin)):  # or the family's check fails
        if _is_per_pair(x, cos, sin, rotary_dim):
            check_broadcast("cos", cos, x)
            check_broadcast("sin", sin, x)
            cos, sin = (_expand_pairs(t, call.options.interleaved) for t in (cos, sin))
        has_many_axes = x.ndim > 4 and can_broadcast(cos, x) and can_broadcast(sin, x)
        if has_many_axes and _count_switches(x, cos, sin) > 2:
            expand = get_namespace(cos).broadcast_to
            cos, sin = (expand(table, (*x.shape[:-1], table.shape[-1])) for table in (cos, sin))
    return {"x": x, "weight": weight, "cos": cos, "sin": sin}


def _is_per_pair(x: Array, cos: Array, sin: Array, rotary_dim: int | None) -> bool:
    """Check the tables' width against `rotary_dim`; return whether they have one entry per pair."""
    width, entries = x.shape[-1], cos.shape[-1]
    if sin.shape[-1] != entries:
        raise ValueError(
            f"sin has shape {tuple(sin.shape)}; "
            f"it must have the last axis of cos, of shape {tuple(cos.shape)}"
        )
    if rotary_dim is None:
        if entries < width:
            raise ValueError(_ambiguous_width_message(x, cos))
        return False
    if rotary_dim % 2 or rotary_dim > width:
        raise ValueError(
            f"rotary_dim is {rotary_dim}; for x of shape {tuple(x.shape)} it must be even and at "
            f"most {width}"
        )
    if entries != rotary_dim and 2 * entries != rotary_dim:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}; rotary_dim={rotary_dim} needs a last axis of "
            f"{rotary_dim}, one entry a column, or of {rotary_dim // 2}, one entry a pair"
        )
    return bool(entries != rotary_dim)


def _ambiguous_width_message(x: Array, cos: Array) -> str:
    width, entries = x.shape[-1], cos.shape[-1]
    text = f"cos has shape {tuple(cos.shape)}, and is narrower than x, of shape {tuple(x.shape)}."
    if 2 * entries <= width:
        text += f" If the tables have one entry for each pair, pass rotary_dim={2 * entries}."
    if entries % 2 == 0:
        text += (
            f" If they have one for each column, and only the first {entries} columns are to be "
            f"rotated, pass rotary_dim={entries}."
        )
    elif 2 * entries > width:
        text += " Its last axis must be rotary_dim, which is even, or half of that."
    return text


def _expand_pairs(table: Array, interleaved: bool) -> Array:
    doubled = get_namespace(table).stack([table, table], -1 if interleaved else -2)
    return doubled.reshape((*table.shape[:-1], 2 * table.shape[-1]))


def _count_switches(x: Array, cos: Array, sin: Array) -> int:
    """Count the adjacent leading axes of `x` that differ in whether `cos` or `sin` is broadcast."""
    sizes = [(*[1] * (x.ndim - table.ndim), *table.shape[:-1]) for table in (cos, sin)]
    kinds = [[shape[i] == 1 for shape in sizes] for i in range(x.ndim - 1) if x.shape[i] != 1]
    return sum(kinds[i - 1] != kinds[i] for i in range(1, len(kinds)))
