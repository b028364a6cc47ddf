"""docs/reference.md says what the docstrings say, and their examples show the true output."""

import ast
import doctest
import importlib
import inspect
import math
import re

import jax
import pytest

from shared_kernels.base.scalars import REQUIRED
from tools import make_reference

PAGE = make_reference.PAGE.read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"(?ms)^### `(.+?)`\n(.*?)(?=^##|\Z)", PAGE))
PREFIXES = {
    **dict.fromkeys(["jaxact", "torchact"], ""),
    **dict.fromkeys(["jaxact.moe", "torchact.moe"], "moe."),
    **{module: f"{module}." for module in ("torchact.nn", "jaxact.linen", "jaxact.nnx")},
    "torchact.formula": "formula.",
    "torchact.hf": "hf.",
}
NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]\d+)?)")


def public(name):
    """The heading and the object of everything that a module exports."""
    module = importlib.import_module(name)
    for each in module.__all__:
        heading = f"{name}.{each}" if f"{name}.{each}" in ENTRIES else PREFIXES[name] + each
        yield heading, getattr(module, each)


def test_the_page_is_up_to_date():
    assert make_reference.page() == PAGE, "run `python -m tools.make_reference`"


def test_the_page_has_the_public_names_under_anchors_of_their_own():
    assert set(ENTRIES) == {heading for module in PREFIXES for heading, _ in public(module)}
    anchors = [make_reference.anchor(heading) for heading in re.findall(r"(?m)^#+ (.*)", PAGE)]
    assert len(anchors) == len(set(anchors))


def test_twin_docstrings_may_differ_only_in_their_own_sections():
    jax_text = "Add.\n\nArgs:\n    x: A row.\n\nIn JAX:\n    One.\n\nExample:\n    >>> 1"
    torch_text = "Add.\n\nArgs:\n    x: A row.\n\nExample:\n    >>> 2"
    assert make_reference.merged("add", [jax_text, torch_text]) == [
        ("", "Add."),
        ("Args", "x: A row."),
        ("In JAX", "One."),
        ("Example", ">>> 1\n\n>>> 2"),
    ]
    with pytest.raises(SystemExit, match=r"(?s)add differ.*\+x: A column"):
        make_reference.merged("add", [jax_text, torch_text.replace("row", "column")])


def shown(heading, module):
    """The parameters of each signature that the page gives for a name in this module."""
    block = re.search(r"(?s)```python\n(.*?)```", ENTRIES[heading])[1]
    for name, text in re.findall(r"(?ms)^([\w.]+)\((.*?)\)(?: -> [^\n]*)?$", block):
        if name in (heading, "module") or name.startswith(f"{module}."):
            args = ast.parse(f"def f({text}): pass").body[0].args
            defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
            pairs = zip(args.args + args.kwonlyargs, defaults + args.kw_defaults, strict=True)
            yield [(a.arg, a in args.kwonlyargs, literal(default)) for a, default in pairs]


def literal(node):
    try:
        return REQUIRED if node is None else ast.literal_eval(node)
    except ValueError:
        return ...


def actual(function):
    """Name, whether it is a keyword only, and default, with `...` for one that is no literal."""

    def default(value):
        is_literal = value is REQUIRED or isinstance(value, int | float | str | tuple | None)
        return REQUIRED if value is inspect.Parameter.empty else value if is_literal else ...

    parameters = inspect.signature(function).parameters
    hidden = ("self", "parent", "name") if "parent" in parameters else ("self",)  # Linen adds two
    return [
        (p.name, p.kind is p.KEYWORD_ONLY, default(p.default))
        for p in parameters.values()
        if p.name not in hidden and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


@pytest.mark.parametrize("module", PREFIXES)
def test_signatures_and_arguments_are_the_real_ones(module):
    """The page is made from the source alone, so compare it with what Python has made of that."""
    for heading, thing in public(module):
        if heading in ("hf.Report", "hf.FusionRecord"):  # users never construct these
            continue
        real = [actual(thing)]
        if inspect.isclass(thing) and "__call__" in dir(thing):
            real = [actual(thing.__init__), actual(getattr(thing, "forward", thing.__call__))]
        assert list(shown(heading, module)) == real, heading

        sections = dict(make_reference.sections(inspect.getdoc(thing)))
        for title, parameters in (("Args", real[0]), ("Call", real[-1])):
            items = make_reference.arguments(sections[title]) if title in sections else []
            described = {name for names, _ in items for name in names}
            assert described <= {name for name, _, _ in parameters}, heading


class NearlyEqual(doctest.OutputChecker):
    """The last digits of a float32, and with them NumPy's padding, vary with CPU and version."""

    def check_output(self, want, got, optionflags):
        want, got = (NUMBER.split("".join(text.split())) for text in (want, got))
        numbers = zip(map(float, want[1::2]), map(float, got[1::2]), strict=True)
        return want[::2] == got[::2] and all(math.isclose(*pair, rel_tol=2e-6) for pair in numbers)


@pytest.mark.slow
@pytest.mark.parametrize("module", PREFIXES)
def test_every_name_has_an_example_that_shows_its_true_output(module):
    runner, report = doctest.DocTestRunner(NearlyEqual(), verbose=False), []
    for heading, thing in public(module):
        example = doctest.DocTestParser().get_doctest(thing.__doc__, {}, heading, module, 0)
        if not example.examples:
            report.append(f"{heading} has no example\n")
        example.globs["__name__"] = "example"
        with jax.default_device(jax.devices("cpu")[0]):
            runner.run(example, out=report.append)
    assert not report, "".join(report)
