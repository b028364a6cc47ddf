"""The passes of `feed_forward`, on one device.

The backward pass saves the routes and z, and nothing of the width of `x` for each row. It gathers
the rows of `x` and of `d_y` inside the matmuls, and recomputes the activation h. Nor does it need
the experts' outputs for the gradient of the routing weights, since

    d_y · (h · down + out_bias) = (d_y · downᵀ) · h + d_y · out_bias

and the activation's backward kernel already loads both factors of the first term.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from shared_kernels.base.arrays import Array, dtype_of, get_namespace
from shared_kernels.base.family import Arrays, Call, Dtypes, Run
from shared_kernels.execution.gradients import compute_vjp
from shared_kernels.execution.portable import compute_dtype
from shared_kernels.families.act import parameters
from shared_kernels.families.act.options import Options as ActOptions
from shared_kernels.families.experts import calls as routing
from shared_kernels.families.experts.checks import ROUTES
from shared_kernels.families.grouped_matmul.calls import matmul_call
from shared_kernels.families.grouped_matmul.declaration import ROUTES as MATMUL_ROUTES
from shared_kernels.families.scaled.declaration import GROUPED
from shared_kernels.math.indexing import take_rows
from shared_kernels.random import dropout


class Options(NamedTuple):
    """The static arguments of `feed_forward`, apart from dropout."""

    activation: tuple[Any, ...] = ()
    """The fields of the activation's options, which exported programs store in this order."""
    capacity: int | None = None
    transposed: tuple[str, ...] = ()
    """Which of `up` (with `gate`) and `down` are passed with their last two axes transposed."""
    tf32: bool = False


def get_act_options(options: Options) -> ActOptions:
    """Return the options of the activation between the two matmuls."""
    return ActOptions(*options.activation)


def compute_residuals(run: Run, call: Call, inputs: Arrays, needs_grad: Dtypes) -> Arrays:
    """Return the routes as "routes.*", and "z", the first matmul's output without its bias."""
    experts = _flatten_tokens(call, inputs["experts"])
    route = routing.route_call(experts.shape[-2:], inputs["up"].shape[-3], call.options.capacity)
    results = run(_make_inner_call(call, route, dict.fromkeys(ROUTES, "int32")), {"x": experts})
    routes = {f"routes.{name}": results[name] for name in MATMUL_ROUTES}
    passes = _Passes(run, call, {**inputs, **routes})
    return {**routes, "z": passes.run_forward(*passes.make_matmul(passes.x, "up", gathers=True))}


def run_forward(run: Run, call: Call, arrays: Arrays) -> Arrays:
    """Return "y" from the residuals: the activation, the second matmul and the weighted sum."""
    passes = _Passes(run, call, arrays)
    rows = passes.run_forward(*passes.make_matmul(passes.run_activation(), "down"))
    y = passes.run_forward(*passes.make_combine(rows), dict(call.results)["y"])
    return {"y": y.reshape(arrays["x"].shape)}


def run_backward(run: Run, call: Call, saved: Arrays) -> Arrays:
    """Return the gradients in `call.results`, from the `saved` inputs, residuals and `d_y`."""
    passes, needs_grad = _Passes(run, call, saved), dict(call.results)
    d_y = get_namespace(passes.x).cast(_flatten_tokens(call, saved["d_y"]), passes.dtype)
    weights = {"x": passes.weights, **passes.routes}
    scale = passes.run_forward(routing.SORT, weights, passes.sum_dtype)
    gradients = _backward_activation(passes, d_y, scale, needs_grad)
    if "d_down" in needs_grad:
        gradients["d_down"] = _backward_down(passes, d_y, scale, needs_grad["d_down"])
    if "d_out_bias" in needs_grad:
        combine, arrays = passes.make_combine(None)
        requested = {"d_bias": needs_grad["d_out_bias"]}
        gradients["d_out_bias"] = passes.run_backward(combine, arrays, d_y, requested)["d_bias"]
    if "d_z" in gradients:
        requested = _rename_keys(needs_grad, d_x="d_x", d_gates="d_gate", d_matrices="d_up")
        up_matmul = passes.make_matmul(passes.x, "up", gathers=True)
        results = passes.run_backward(*up_matmul, gradients["d_z"], requested)
        gradients.update(_rename_keys(results, d_x="d_x", d_gate="d_gates", d_up="d_matrices"))
    return {n: gradients[n].reshape(saved[n.removeprefix("d_")].shape) for n in needs_grad}


def _backward_activation(passes: _Passes, d_y: Array, scale: Array, needs_grad: Dtypes) -> Arrays:
    """Return those of `d_z`, `d_weights` and the activation's gradients that `needs_grad` needs."""
    requested = {f"d_{n}": needs_grad[f"d_{n}"] for n in parameters.AXES if f"d_{n}" in needs_grad}
    if "d_bias" in needs_grad or "d_gate_bias" in needs_grad:
        requested["d_bias"] = passes.sum_dtype if passes.has_gate else needs_grad["d_bias"]
    if "d_x" in needs_grad or "d_up" in needs_grad or "d_gate" in needs_grad:
        requested["d_x"] = passes.dtype
    if "d_weights" in needs_grad:
        requested["d_row_scale"] = passes.sum_dtype
    if not requested:
        return {}
    # Before its weight is applied, this gradient may be beyond the range of float16.
    dtype = "float32" if passes.dtype == "float16" else passes.dtype
    d_h = passes.run_forward(*passes.make_matmul(d_y, "down", gathers=True, transposes=True), dtype)
    gradients = passes.run_backward(*passes.make_activation(scale), d_h, requested)

    if "d_x" in gradients:
        gradients["d_z"] = gradients.pop("d_x")
    if "d_bias" in gradients and passes.has_gate:
        d_biases, xp = gradients.pop("d_bias"), get_namespace(d_y)
        hidden = d_biases.shape[-1] // 2
        halves = {"d_gate_bias": d_biases[..., :hidden], "d_bias": d_biases[..., hidden:]}
        gradients.update({n: xp.cast(halves[n], needs_grad[n]) for n in halves if n in needs_grad})
    if "d_weights" in needs_grad:
        d_scale = gradients.pop("d_row_scale")
        if "out_bias" in passes.arrays:  # as a matrix of one column for each expert
            columns = {"x": d_y, "matrices": passes.arrays["out_bias"][..., None], **passes.routes}
            bias_matmul = matmul_call(False, passes.call.options.tf32, gathers=True)
            d_scale = d_scale + passes.run_forward(bias_matmul, columns, passes.sum_dtype)[..., 0]
        requested = {"d_x": needs_grad["d_weights"]}
        unsorted = passes.run_backward(routing.SORT, passes.routes, d_scale, requested)
        gradients["d_weights"] = unsorted["d_x"]
    return gradients


def _backward_down(passes: _Passes, d_y: Array, scale: Array, dtype: str) -> Array:
    """Return `d_down` in `dtype`: Σ scale · hᵀ · d_y over the rows of each expert."""
    requested = {"d_matrices": dtype}
    # In float16, a weight times h may overflow where the weight times d_y does not.
    if passes.dtype == "float16":
        d_rows = passes.run_backward(*passes.make_combine(None), d_y, {"d_x": passes.dtype})["d_x"]
        down_matmul = passes.make_matmul(passes.run_activation(), "down")
        return passes.run_backward(*down_matmul, d_rows, requested)["d_matrices"]
    # The matmul that gave d_h has the same matrices, with d_y as its rows.
    down_matmul = passes.make_matmul(d_y, "down", gathers=True, transposes=True)
    return passes.run_backward(*down_matmul, passes.run_activation(scale), requested)["d_matrices"]


class _Passes:
    """Describes and runs the passes of one call, given its arrays and its routes."""

    def __init__(self, run: Run, call: Call, arrays: Arrays) -> None:
        self.run, self.call, self.arrays = run, call, arrays
        self.x = _flatten_tokens(call, arrays["x"])
        self.weights = _flatten_tokens(call, arrays["weights"])
        self.routes = {name: arrays[f"routes.{name}"] for name in MATMUL_ROUTES}
        self.dtype, self.sum_dtype = dtype_of(self.x), compute_dtype(call, arrays)
        self.has_gate = "gate" in arrays

    def run_forward(self, inner: Call, arrays: Arrays, dtype: str | None = None) -> Array:
        """Run a forward pass. Its result has the dtype of `x`, unless another is given."""
        return self.run(_make_inner_call(self.call, inner, {"y": dtype or self.dtype}), arrays)["y"]

    def run_backward(self, inner: Call, arrays: Arrays, d_y: Array, needs_grad: Dtypes) -> Arrays:
        """Return the gradients in `needs_grad` of the call `inner`, given its `d_y`."""
        call = _make_inner_call(self.call, inner, {})
        return compute_vjp(self.run, call, {**arrays, "d_y": d_y}, needs_grad)

    def make_matmul(
        self, x: Array, name: str, gathers: bool = False, transposes: bool = False
    ) -> tuple[Call, Arrays]:
        """Return the call and arrays of `x` times the matrices `name`, or their `transposes`."""
        options, gated = self.call.options, name == "up" and self.has_gate
        inner = matmul_call(
            (name in options.transposed) != transposes, options.tf32, gathers, gated
        )
        gates = {"gates": self.arrays["gate"]} if gated else {}
        return inner, {"x": x, "matrices": self.arrays[name], **gates, **self.routes}

    def make_combine(self, rows: Array | None) -> tuple[Call, Arrays]:
        """Return the call and arrays of the weighted sum of `rows`.

        `rows` may be None in a backward pass, where only the weights' gradient would read it.
        """
        arrays = _rename_keys({**self.arrays, "rows": rows}, x="rows", bias="out_bias")
        return routing.COMBINE, {**arrays, "weights": self.weights, **self.routes}

    def make_activation(self, scale: Array | None) -> tuple[Call, Arrays]:
        """Return the call and arrays that compute h from z, times a `scale` for each row."""
        names = {name: name for name in ("bias", *parameters.AXES, "key", "col_ids")}
        arrays = _rename_keys({**self.arrays, "scale": scale}, x="z", row_scale="scale", **names)
        arrays["group_sizes"] = self.routes["group_sizes"]
        options = get_act_options(self.call.options)
        if self.has_gate:
            options = options._replace(layout="gate_first")
            arrays.update(self._pack_biases())
        inner = Call(GROUPED, options, self.call.p, ragged=self.call.ragged)
        if not inner.p:
            return inner, arrays
        # Axis 0 tells the framework layer that a row's mask index is not its row index.
        is_shared = dropout.shares_columns(self.call, self.arrays["x"].ndim)
        inner = inner.replace(broadcast_dims=(0, 1) if is_shared else (0,))
        return inner, {**arrays, "row_ids": self._compute_row_ids()}

    def run_activation(self, scale: Array | None = None) -> Array:
        return self.run_forward(*self.make_activation(scale))

    def _pack_biases(self) -> Arrays:
        """Return "gate_bias" and "bias" side by side as "bias", if there is either."""
        biases, xp = [self.arrays.get(n) for n in ("gate_bias", "bias")], get_namespace(self.x)
        if not (shapes := [bias.shape for bias in biases if bias is not None]):
            return {}
        zeros = xp.zeros(shapes[0], self.sum_dtype, self.x)
        halves = [zeros if bias is None else xp.cast(bias, self.sum_dtype) for bias in biases]
        return {"bias": xp.concatenate(halves, -1)}

    def _compute_row_ids(self) -> Array:
        """Return each row's dropout mask index, token · K + k, as in an array (..., K, N)."""
        x, batch, choices = self.arrays["x"], self.call.batch_dims, self.weights.shape[-1]
        tokens = self.arrays.get("row_ids")
        if tokens is None:
            tokens = dropout.row_positions(self.call, x.shape, x)
        sources = self.routes["sources"]
        token = take_rows(tokens.reshape(self.x.shape[:-1]), sources // max(choices, 1), batch)
        return token * choices + get_namespace(x).cast(sources % max(choices, 1), dtype_of(token))


def _make_inner_call(call: Call, inner: Call, results: Dtypes) -> Call:
    """Return `inner` with `results`, and the `batch_dims` and `portable` of the outer `call`."""
    dtypes = tuple(results.items())
    return inner.replace(results=dtypes, batch_dims=call.batch_dims, portable=call.portable)


def _flatten_tokens(call: Call, array: Array) -> Array:
    """Reshape `array` to (*batch, tokens, last axis), keeping the `call.batch_dims` axes."""
    batch, shape = call.batch_dims, array.shape
    return array.reshape((*shape[:batch], math.prod([*shape[batch:-1]]), shape[-1]))


def _rename_keys(mapping: Arrays, **old_names: str) -> Arrays:
    """For each keyword `new="old"`, the entry "old" under the name "new", if there is one."""
    return {new: mapping[old] for new, old in old_names.items() if mapping.get(old) is not None}
