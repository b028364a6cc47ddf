"""The VJP logic that `jax.custom_vjp` and `torch.autograd.Function` share."""

from collections.abc import Collection, Iterable

from shared_kernels.base.arrays import get_namespace
from shared_kernels.base.family import FAMILIES, MASK_AXES, Arrays, Call, Dtypes, Run


def saved_names(call: Call, names: Iterable[str], needs_grad: Collection[str]) -> list[str]:
    """Return those of the inputs and results `names` that the gradients of `needs_grad` need."""
    saved = FAMILIES[call.family].save_for_backward(call, needs_grad)
    return [name for name in names if name in saved or name in MASK_AXES]


def plan_backward(
    call: Call, names: Collection[str], needs_grad: Dtypes
) -> tuple[list[Call], dict[str, str]]:
    """Return the backward calls that compute `needs_grad`, such as `d_x`, from the arrays `names`.

    Also return the name of the array that holds each gradient, which may be another input's or an
    output's gradient. A gradient that no output gradient reaches has no entry.
    """
    family = FAMILIES[call.family]
    aliases, calls = family.aliased_gradients(call, names, needs_grad), []
    for portable in (False, True):
        results = [
            (name, dtype)
            for name, dtype in needs_grad.items()
            if name not in aliases and (name in family.portable_gradients) == portable
        ]
        if results:
            is_portable = call.portable or portable
            calls.append(call.replace(results=tuple(results), backward=True, portable=is_portable))
    sources = {name: aliases.get(name, name) for name in needs_grad}
    return calls, {name: source for name, source in sources.items() if source}


def compute_vjp(run: Run, call: Call, arrays: Arrays, needs_grad: Dtypes) -> Arrays:
    """Return the gradients in `needs_grad`, from the saved `arrays` and the output gradients."""
    calls, sources = plan_backward(call, arrays, needs_grad)
    values = dict(arrays)
    for backward in calls:
        values.update(run(backward, arrays))
    return {
        name: get_namespace(values[source]).cast(values[source], needs_grad[name])
        for name, source in sources.items()
    }


def check_smooth(call: Call) -> None:
    """Raise NotImplementedError unless autodiff of the portable path is valid for `call`."""
    if not FAMILIES[call.family].is_smooth:
        raise NotImplementedError(
            "a product of operands that are rounded to 8 bits has first derivatives in reverse "
            "mode only; use a 16-bit layer for forward mode or second derivatives"
        )
