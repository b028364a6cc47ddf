"""The options that select the operation of a call."""

from typing import NamedTuple


class Options(NamedTuple):
    """The step: "route", "dispatch", "sort" or "combine". Only "route" uses the other fields."""

    step: str = "dispatch"
    num_experts: int = 0
    capacity: int = 0
    """The number of rows that "route" assigns, or 0 if there is one for each choice."""
