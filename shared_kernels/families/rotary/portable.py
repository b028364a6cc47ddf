"""Both passes in array operations."""

from shared_kernels.base.arrays import Array, get_namespace
from shared_kernels.base.family import Arrays, Call
from shared_kernels.execution.portable import Dropout
from shared_kernels.families.norm import portable as norm
from shared_kernels.families.norm.options import Options as NormOptions
from shared_kernels.families.rotary.options import Options


def run_forward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    u, cos, sin = _normalize_input(call, arrays, drop), arrays["cos"], arrays["sin"]
    rotated = u[..., : cos.shape[-1]]
    return {"y": _concat_rest(rotated * cos + _rotate_pairs(call.options, rotated) * sin, u)}


def run_backward(call: Call, arrays: Arrays, drop: Dropout) -> Arrays:
    options, requested, cos = call.options, dict(call.results), arrays["cos"]
    d_rot = arrays["d_y"][..., : cos.shape[-1]]
    d_u = _concat_rest(d_rot * cos - _rotate_pairs(options, d_rot * arrays["sin"]), arrays["d_y"])
    results = {"d_x": d_u}
    if options.normed:
        results = norm.run_backward(_as_norm(call), {**arrays, "d_y": d_u}, drop)
    if "d_cos" in requested or "d_sin" in requested:
        rotated = _normalize_input(call, arrays, drop)[..., : cos.shape[-1]]
        results |= {"d_cos": d_rot * rotated, "d_sin": d_rot * _rotate_pairs(options, rotated)}
    return results


def _as_norm(call: Call) -> Call:
    options = NormOptions(eps=call.options.eps, weight_offset=call.options.weight_offset)
    return call.replace(options=options)


def _normalize_input(call: Call, arrays: Arrays, drop: Dropout) -> Array:
    if not call.options.normed:
        return arrays["x"]
    return norm.run_forward(_as_norm(call), arrays, drop)["y"]


def _rotate_pairs(options: Options, rotated: Array) -> Array:
    """Return `rotated` with each pair of columns (a, b) replaced by (-b, a)."""
    xp, half = get_namespace(rotated), rotated.shape[-1] // 2
    if not options.interleaved:
        return xp.concatenate([-rotated[..., half:], rotated[..., :half]], -1)
    pairs = rotated.reshape((*rotated.shape[:-1], half, 2))
    return xp.stack([-pairs[..., 1], pairs[..., 0]], -1).reshape(rotated.shape)


def _concat_rest(rotated: Array, full: Array) -> Array:
    """Return `full` with its first columns replaced by `rotated`."""
    if rotated.shape[-1] == full.shape[-1]:
        return rotated
    return get_namespace(rotated).concatenate([rotated, full[..., rotated.shape[-1] :]], -1)
