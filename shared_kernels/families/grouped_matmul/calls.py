"""From the arguments of a public function to a `Call`."""

from shared_kernels.base.family import Call
from shared_kernels.families.grouped_matmul.declaration import GROUPED_MATMUL
from shared_kernels.families.grouped_matmul.options import Options


def matmul_call(transposed: bool, tf32: bool, gathers: bool = False, gated: bool = False) -> Call:
    """Return the `Call` of a grouped matmul. The arguments are the fields of `Options`."""
    return Call(GROUPED_MATMUL, Options(transposed, tf32, gathers, gated))
