"""The operator `torchact::fused`, which programs exported by release 0.1 call with this schema."""

from typing import Any

from torch import Tensor

from shared_kernels.base.family import Call
from shared_kernels.families.act.declaration import ACT
from shared_kernels.families.act.options import Options
from torchact._core.autograd import operator

_ARRAYS = ("x", "up", "bias", "up_bias", "residual", "d_y", "key", "row_ids", "col_ids")
_RESULTS = ("y", "d_x", "d_up", "d_bias", "d_up_bias")
_ARGUMENTS = (
    *_ARRAYS,
    "words",
    *("activation", "parameter", "layout", "limit", "limit_after", "up_offset"),
    *("p", "broadcast_dims", "batch_dims", "ragged", "portable"),
    *_RESULTS,
)

operator.LIBRARY.define(
    "fused(Tensor? x, Tensor? up, Tensor? bias, Tensor? up_bias, Tensor? residual, Tensor? dy, "
    "Tensor? key, Tensor? rows, Tensor? cols, SymInt[]? key_words, "
    "str activation, float? parameter, str? layout, float? limit, bool limit_after, "
    "float up_offset, float p, int[]? broadcast_dims, int batch_dims, bool ragged, bool portable, "
    "str? y_dtype, str? dx_dtype, str? dup_dtype, str? dbias_dtype, str? dup_bias_dtype"
    ") -> Tensor[]"
)


def _run_legacy_call(*arguments: Any) -> list[Tensor]:
    values = {n: value for n, value in zip(_ARGUMENTS, arguments, strict=True) if value is not None}
    call = Call(
        ACT,
        Options(**{name: values[name] for name in Options._fields if name in values}),
        broadcast_dims=tuple(values.get("broadcast_dims", ())),
        results=tuple((name, values[name]) for name in _RESULTS if name in values),
        backward="d_y" in values,
        **{name: values[name] for name in ("p", "batch_dims", "ragged", "portable")},
    )
    arrays = {name: values[name] for name in _ARRAYS if name in values}
    return operator.call_operator(call, arrays, tuple(values.get("words", ())))


for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
    operator.LIBRARY.impl("fused", _run_legacy_call, _key)
