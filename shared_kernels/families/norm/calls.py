"""From the Python-valued arguments of a public function to a `Call`."""

from typing import Any

from shared_kernels.base.family import Call
from shared_kernels.base.scalars import check_dropout, check_eps, check_number
from shared_kernels.families.norm.declaration import NORM
from shared_kernels.families.norm.options import Options


def norm_call(centred: bool, eps: Any, weight_offset: Any, dtype: str | None) -> Call:
    """Check the keywords, and return the `Call` of LayerNorm if `centred`, or else of RMSNorm."""
    offset = check_number("weight_offset", weight_offset)
    return Call(NORM, Options(centred, False, check_eps(eps), offset, dtype))


def fused_call(centred: bool, eps: Any, weight_offset: Any, dtype: str | None, *drop: Any) -> Call:
    """As `norm_call`, of the residual sum. `drop` is `p`, `training` and `broadcast_dims`."""
    offset = check_number("weight_offset", weight_offset)
    return Call(NORM, Options(centred, True, check_eps(eps), offset, dtype), *check_dropout(*drop))
