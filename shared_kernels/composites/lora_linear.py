"""Linear layers with LoRA adapters. All matrices have PyTorch's layout, with the inputs last.

    h = scale · dropout(x) · aᵀ               d_h = scale · d_y · b
    y = bias + h · bᵀ + x · weightᵀ           d_x = dropout(d_h · a) + d_y · weight

Each sum is made by matmuls that accumulate into one array, so no term is stored or added on its
own. The base matmul comes last, since it is compute-bound and hides reading the accumulator.

Sibling projections, such as those to queries, keys and values, are one call. Their adapters have
one rank, and are stacked for a single matmul with `x`. Their arrays are `weight`, `lora_a`,
`lora_b`, `bias` and `y`, then `weight1` and so on. Without a weight, `y` is the adapter's term.
"""

from typing import NamedTuple

from shared_kernels.arguments.checks import check_float
from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import MASK_AXES, Arrays, Axes, Call, Dtypes, Run, register_op
from shared_kernels.base.scalars import check_dropout, check_number
from shared_kernels.execution.composite import Composite
from shared_kernels.execution.gradients import compute_vjp
from shared_kernels.families.dropout_matmul import declaration as dropout_matmul

MAX_RANK = 256
"""The dropout kernels hold a tile of all of `h`'s columns in registers."""


class Options(NamedTuple):
    scale: float = 1.0
    suffixes: tuple[str, ...] = ("",)
    """For each sibling projection, the suffix of its arrays' names."""


def make_call(scale: float, p: float, training: bool, count: int = 1) -> Call:
    """Check the scalar arguments of `lora_linear`, and describe a call with `count` siblings."""
    options = Options(check_number("scale", scale), ("", *[f"{i}" for i in range(1, count)]))
    return Call(LORA_LINEAR, options, check_dropout(p, training, ())[0])


def check_arrays(call: Call, arrays: Arrays, is_transposed: bool = False) -> Dtypes:
    """Check a user's arrays, whose matrices are in Flax's layout if `is_transposed`."""
    x, dtype = arrays["x"], check_float("x", arrays["x"])
    if not x.ndim:
        raise ValueError("x has shape (); it must have shape (..., K)")

    def check_matrix(name: str, rows: str | int, cols: int) -> int:
        """Return the row count of the matrix `name`, which must equal `rows` if that is a size."""
        shape = tuple(arrays[name].shape)[:: -1 if is_transposed else 1]
        if len(shape) != 2 or shape[1] != cols or not (isinstance(rows, str) or shape[0] == rows):
            expected = ", ".join(map(str, (cols, rows) if is_transposed else (rows, cols)))
            raise ValueError(
                f"{name} has shape {tuple(arrays[name].shape)}; with x of shape {tuple(x.shape)} "
                f"and the other matrices, it must have shape ({expected})"
            )
        return shape[0]  # type: ignore[no-any-return]

    for name, array in arrays.items():
        allowed = dtype if name.startswith(("x", "weight")) else "float32"
        if check_float(name, array) not in (dtype, allowed):
            choices = " or ".join(dict.fromkeys([dtype, allowed]))
            raise TypeError(
                f"{name} has dtype {dtype_of(array)}; with x in {dtype} it needs {choices}"
            )
    for s in call.options.suffixes:
        width = check_matrix(f"weight{s}", "N", x.shape[-1]) if f"weight{s}" in arrays else "N"
        if not 1 <= (rank := check_matrix(f"lora_a{s}", "R", x.shape[-1])) <= MAX_RANK:
            raise ValueError(f"lora_a{s} has the LoRA rank {rank}; it must be from 1 to {MAX_RANK}")
        width = check_matrix(f"lora_b{s}", width, rank)
        if f"bias{s}" in arrays and (shape := tuple(arrays[f"bias{s}"].shape)) != (width,):
            raise ValueError(f"bias{s} has shape {shape}; it must have shape {(width,)}")
    return {f"y{s}": dtype for s in call.options.suffixes}


def _get_axes(options: Options) -> Axes:
    axes = {"x": "rows cols"}
    for s in options.suffixes:
        outputs = f"outputs.{s}" if s else "outputs"
        axes.update(
            {f"weight{s}": f"{outputs} cols", f"bias{s}": outputs, f"y{s}": f"rows {outputs}"}
        )
        axes.update({f"lora_a{s}": "rank cols", f"lora_b{s}": f"{outputs} rank"})
    return Axes(axes, unsharded=("rank",))


def _make_dropout_call(call: Call, arrays: Arrays, scale: float) -> tuple[Call, Arrays]:
    """The call of `dropout_matmul` and its inputs, among which `a` has an axis for the siblings."""
    x, a, count = arrays["x"], arrays["a"], len(call.options.suffixes)
    inputs = {"x": x, "a": a.reshape((count, *[1] * (x.ndim - 1), len(a) // count, a.shape[1]))}
    inputs.update({name: arrays[name] for name in MASK_AXES if name in arrays})
    options, results = dropout_matmul.Options(scale), (("h", dtype_of(x)),)
    inner = call.replace(family=dropout_matmul.DROPOUT_MATMUL, options=options)
    return inner.replace(results=results, backward=False), inputs


def _project_down(run: Run, call: Call, inputs: Arrays, needs_grad: Dtypes) -> Arrays:
    """The residuals: the stacked `a`, and each sibling's `b` and `h`, all in the dtype of `x`."""
    x, (scale, suffixes), rank = inputs["x"], call.options, len(inputs["lora_a"])
    xp = get_namespace(x)
    groups = [[inputs[f"lora_a{s}"] for s in suffixes], *[[inputs[f"lora_b{s}"]] for s in suffixes]]
    a, *bs = xp.concatenate_and_cast(groups, dtype_of(x))
    if call.p:  # h is (siblings, ..., rank), and without dropout (..., siblings · rank)
        h = run(*_make_dropout_call(call, {**inputs, "a": a}, scale))["h"]
    else:
        h = xp.add_matmul(None, x, a.T, scale)
    residuals = {"a": a}
    for i, s in enumerate(suffixes):
        residuals[f"b{s}"] = bs[i]
        residuals[f"h{s}"] = h[i] if call.p else h[..., i * rank : (i + 1) * rank]
    return residuals


def _project_up(run: Run, call: Call, arrays: Arrays) -> Arrays:
    add_matmul, outputs = get_namespace(arrays["x"]).add_matmul, {}
    for s in call.options.suffixes:
        y = add_matmul(arrays.get(f"bias{s}"), arrays[f"h{s}"], arrays[f"b{s}"].T, 1.0)
        weight = arrays.get(f"weight{s}")
        outputs[f"y{s}"] = y if weight is None else add_matmul(y, arrays["x"], weight.T, 1.0)
    return outputs


def _compute_gradients(run: Run, call: Call, saved: Arrays) -> Arrays:
    """An unused sibling has no `d_y`, and its arrays get no gradients."""
    x, needs_grad = saved["x"], dict(call.results)
    xp, gradients = get_namespace(x), _compute_down_gradients(run, call, saved)
    for s in [s for s in call.options.suffixes if f"d_y{s}" in saved]:
        d_y = saved[f"d_y{s}"]
        for name, operand in ((f"d_lora_b{s}", saved[f"h{s}"]), (f"d_weight{s}", x)):
            if name in needs_grad:
                gradients[name] = xp.sum_outer_products(d_y, operand, needs_grad[name])
        if f"d_bias{s}" in needs_grad:
            d_bias = xp.column_sums(d_y)
            while d_bias.ndim > 1:  # PyTorch sums one axis at a time
                d_bias = xp.column_sums(d_bias)
            gradients[f"d_bias{s}"] = xp.cast(d_bias, needs_grad[f"d_bias{s}"])
        if "d_x" in needs_grad and f"weight{s}" in saved:
            gradients["d_x"] = xp.add_matmul(gradients["d_x"], d_y, saved[f"weight{s}"], 1.0)
    return gradients


def _compute_down_gradients(run: Run, call: Call, saved: Arrays) -> Arrays:
    """The gradients that flow through `h`: each `d_lora_a`, and the adapters' part of `d_x`."""
    x, (scale, suffixes), needs_grad = saved["x"], call.options, dict(call.results)
    xp, rank = get_namespace(x), len(saved["lora_a"])
    trained = [s for s in suffixes if f"d_lora_a{s}" in needs_grad and f"d_y{s}" in saved]
    dtypes = {"d_x": dtype_of(x)} if "d_x" in needs_grad else {}
    if trained:
        dtypes["d_a"] = "float64" if dtype_of(x) == "float64" else "float32"
    if not dtypes:
        return {}

    def compute_d_h(s: str) -> Array:
        if f"d_y{s}" not in saved:
            return xp.zeros(saved[f"h{s}"].shape, dtype_of(x), x)
        return xp.add_matmul(None, saved[f"d_y{s}"], saved[f"b{s}"], scale)

    d_hs = [compute_d_h(s)[None] if call.p else compute_d_h(s) for s in suffixes]
    d_h = xp.concatenate(d_hs, 0 if call.p else -1) if len(d_hs) > 1 else d_hs[0]
    if call.p:
        inner, inputs = _make_dropout_call(call, saved, 1.0)
        gradients = compute_vjp(run, inner, {**inputs, "d_h": d_h}, dtypes)
    else:
        gradients = {"d_x": xp.add_matmul(None, d_h, saved["a"], 1.0)} if "d_x" in dtypes else {}
        if trained:
            gradients["d_a"] = xp.sum_outer_products(d_h, x, dtypes["d_a"])
    d_a = gradients.pop("d_a").reshape(saved["a"].shape) if trained else None
    for s in trained:
        start = suffixes.index(s) * rank
        gradients[f"d_lora_a{s}"] = xp.cast(d_a[start : start + rank], needs_grad[f"d_lora_a{s}"])  # type: ignore[index]
    return gradients


LORA_LINEAR = register_op(
    Composite(
        name="lora_linear",
        options=Options,
        axes=_get_axes,
        check=check_arrays,
        residuals=_project_down,
        forward=_project_up,
        backward=_compute_gradients,
    )
)
