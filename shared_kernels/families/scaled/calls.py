"""From a call of the act family to one with a row scale or groups."""

from typing import Any

from shared_kernels.base.family import Arrays, Call
from shared_kernels.families.scaled.declaration import GROUPED, ROW_SCALED


def with_rows(call: Call, arrays: Arrays, row_scale: Any, group_sizes: Any) -> tuple[Call, Arrays]:
    """Return an act `call` and its `arrays`, extended by `row_scale`, `group_sizes` or both."""
    family = ROW_SCALED if group_sizes is None else GROUPED
    arrays = {**arrays, "row_scale": row_scale, "group_sizes": group_sizes}
    return call.replace(family=family), arrays
