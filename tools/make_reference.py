"""Write docs/reference.md from the docstrings: `python -m tools.make_reference`.

It reads the source and imports none of it, so the page is the same whatever is installed.

A docstring is Markdown, followed by indented sections such as `Args:`, `Returns:` and `Example:`.
A function that is in both packages is shown once. Its two docstrings must therefore be the same,
except for the sections `In JAX:`, `In PyTorch:` and `Example:`.
"""

import ast
import difflib
import functools
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"
PACKAGES = ("jaxact", "torchact")

# The topics of the packages' top-level names, with the files that the packages import them from.
TOPICS = {
    "Activations": ("activations",),
    "Bias, dropout and residual": ("fused", "keys"),
    "Gating and projection": ("gating", "projection"),
    "Norms": ("norms",),
    "Rotary embedding": ("rotation",),
    "Head and loss": ("losses",),
    "LoRA": ("lora",),
    "FP8": ("fp8",),
    "Activations by name": ("lookup", "activation"),
    "Choosing the path": ("backends",),
}
# The other topics, with the prefix of their headings and their modules.
NAMESPACES = {
    "Experts": ("moe", ("jaxact.moe", "torchact.moe")),
    "Formulas": ("formula", ("shared_kernels.arguments.formula",)),
    "PyTorch modules": ("torchact.nn", ("torchact.nn",)),
    "Flax Linen modules": ("jaxact.linen", ("jaxact.linen",)),
    "Flax NNX modules": ("jaxact.nnx", ("jaxact.nnx",)),
    "Hugging Face models": ("hf", ("torchact.hf",)),
}
# The modules whose docstrings, after their first line, open a topic.
OPENINGS = {
    "Activations": ("jaxact.activations", "torchact.activations"),
    **{topic: modules for topic, (prefix, modules) in NAMESPACES.items() if prefix != "hf"},
}

# The constructors that are inherited from a framework. A test compares them with the real ones.
_SCALE = (
    "epsilon: float = 1e-6, dtype: DTypeLike | None = None, param_dtype: DTypeLike = jnp.float32"
)
_AXES = (
    "scale_init, reduction_axes: int | Sequence[int] = -1, feature_axes: int | Sequence[int] = -1, "
    "axis_name: str | None = None, axis_index_groups: Any = None, use_fast_variance: bool = True, "
    "force_float32_reductions: bool = True"
)
INHERITED = {
    **dict.fromkeys(
        ["torchact.nn.ReLU", "torchact.nn.SiLU", "torchact.nn.Mish"], "inplace: bool = False"
    ),
    "torchact.nn.LeakyReLU": "negative_slope: float = 0.01, inplace: bool = False",
    "torchact.nn.GLU": "dim: int = -1",
    "torchact.nn.PReLU": "num_parameters: int = 1, init: float = 0.25, "
    "device: torch.device | str | None = None, dtype: torch.dtype | None = None",
    "jaxact.linen.Dropout": "rate: float, broadcast_dims: Sequence[int] = (), "
    'deterministic: bool | None = None, rng_collection: str = "dropout"',
    "jaxact.linen.RMSNorm": f"{_SCALE}, use_scale: bool = True, {_AXES}",
    "jaxact.linen.LayerNorm": f"{_SCALE}, use_bias: bool = True, use_scale: bool = True, "
    f"bias_init: Initializer = zeros, {_AXES}",
}
OWN_SECTIONS = ("In JAX", "In PyTorch", "Example")


class Definition(NamedTuple):
    """A statement at the top of a module."""

    module: str
    node: ast.stmt


class Entry(NamedTuple):
    """One heading of the page, with its definition in each module that exports it."""

    heading: str
    definitions: dict[str, Definition]


@functools.cache
def source(module):
    """The text of one of the project's modules, or "" for any other."""
    path = ROOT.joinpath(*module.split("."))
    files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists()]
    return files[0].read_text(encoding="utf-8") if files else ""


@functools.cache
def tree(module):
    return ast.parse(source(module))


def imported_from(module, name):
    for node in tree(module).body:
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return node.module
    return None


def find(module, name):
    """Where the project defines what `module` calls `name`, or None if it does not."""
    for node in tree(module).body:
        targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
        if name in [getattr(node, "name", None), *(getattr(t, "id", None) for t in targets)]:
            return Definition(module, node)
    origin = imported_from(module, name)
    return find(origin, name) if origin else None


def exported(modules):
    """Each name in the `__all__` of `modules`, with its definition in those that have it."""
    names = {}
    for module in modules:
        for name in ast.literal_eval(find(module, "__all__").node.value):
            found = find(module, name)
            if not found or not isinstance(found.node, ast.FunctionDef | ast.ClassDef):
                sys.exit(f"{module}.{name} does not lead to a def or a class")
            names.setdefault(name, {})[module] = found
    return names


def topics():
    """The entries of each topic, in the order of the source."""
    files = [(file, topic) for topic, own in TOPICS.items() for file in own]
    places = {file: (index, topic) for index, (file, topic) in enumerate(files)}
    placed = []
    for name, found in exported(PACKAGES).items():
        package, first = next(iter(found.items()))
        file = imported_from(package, name).rpartition(".")[2]
        if file not in places:
            sys.exit(f"{package}.{name} comes from {file}.py; add that file to TOPICS")
        heading = name if len(found) > 1 else f"{package}.{name}"
        placed.append((*places[file], _position(first), Entry(heading, found)))
    result = {}
    for _, topic, _, entry in sorted(placed):
        result.setdefault(topic, []).append(entry)
    for topic, (prefix, modules) in NAMESPACES.items():
        entries = [Entry(f"{prefix}.{name}", found) for name, found in exported(modules).items()]
        result[topic] = sorted(entries, key=lambda e: _position(e.definitions[modules[0]]))
    return result


def _position(definition):
    return definition.module, definition.node.lineno


def spelled(module, node):
    """An annotation or a default as written, with constants and private aliases spelled out."""

    def value(match):
        found = match[0] != "REQUIRED" and find(module, match[0])
        return spelled(found.module, found.node.value) if found else match[0]

    text = " ".join(ast.get_source_segment(source(module), node).split())
    return re.sub(r"\b(_\w+|[A-Z_]{2,})\b", value, text)


def parameter(module, name, annotation, default):
    text = f"{name}: {spelled(module, annotation)}" if annotation else name
    return f"{text} = {spelled(module, default)}".removesuffix(" = REQUIRED") if default else text


def parameters(module, function):
    """Those of a `def` but `self`, each as it is written, with `*` before the keywords."""
    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    listed = [(a.arg, a.annotation, d) for a, d in zip(positional, defaults, strict=True)]
    if args.vararg:
        listed.append((f"*{args.vararg.arg}", args.vararg.annotation, None))
    elif args.kwonlyargs:
        listed.append(("*", None, None))
    listed += [
        (a.arg, a.annotation, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True)
    ]
    if args.kwarg:
        listed.append((f"**{args.kwarg.arg}", args.kwarg.annotation, None))
    return [parameter(module, *each) for each in listed if each[0] != "self"]


def method(definition, *names):
    """The method with one of these names, from a class or its bases within the project."""
    module, node = definition
    for member in node.body:
        if getattr(member, "name", None) in names:
            return Definition(module, member)
    bases = [find(module, base.id) for base in node.bases if isinstance(base, ast.Name)]
    return next(filter(None, (method(base, *names) for base in bases if base)), None)


def fields(node):
    """The public fields of a dataclass or a named tuple, each with the string that follows it."""
    for member, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.AnnAssign) and not re.match(r"_\w", member.target.id):
            yield member, after.value.value if isinstance(after, ast.Expr) else None


def constructor(heading, definition):
    if init := method(definition, "__init__"):
        return parameters(*init)
    listed = {text.split(":")[0]: text for text in INHERITED.get(heading, "").split(", ") if text}
    for field, _ in fields(definition.node):
        name = field.target.id
        text = parameter(definition.module, name, field.annotation, field.value)
        listed[name] = "*" if name == "_" else text  # `_: dataclasses.KW_ONLY`
    return list(listed.values())


def call(name, listed, result=""):
    """A signature on one line, or else with a line for each parameter."""
    end = f") -> {result}" if result else ")"
    line = f"{name}({', '.join(listed)}{end}"
    return (
        line if len(line) <= 100 else "\n".join([f"{name}(", *(f"    {p}," for p in listed), end])
    )


def signature_of(name, definition, respell=str):
    module, node = definition
    if isinstance(node, ast.FunctionDef):
        listed = [respell(text) for text in parameters(module, node)]
        result = spelled(module, node.returns)
        if "contextlib.contextmanager" in map(ast.unparse, node.decorator_list):
            result = result.replace("Iterator", "AbstractContextManager")
        return call(name, listed, respell(result))
    if forward := method(definition, "forward", "__call__"):
        return f"{call(name, constructor(name, definition))}\n{signature_of('module', forward)}"
    if method(definition, "__init__"):
        return call(name, constructor(name, definition))
    listed = [parameter(module, f.target.id, f.annotation, None) for f, _ in fields(node)]
    return call(name, [re.sub(r"\bT\b", "Array", text) for text in listed])


def _for_both(text):
    text = re.sub(r"\b(ArrayLike|Tensor)\b", "Array", text)
    return re.sub(r"\b(DTypeLike|torch\.dtype)\b", "DType", text)


def signatures(entry):
    """One signature if the packages differ in their array types alone, and otherwise both."""
    heading, definitions = entry
    if len(definitions) == 1:
        return signature_of(heading, *definitions.values())
    shown = [signature_of(heading, each, _for_both) for each in definitions.values()]
    # JAX's `ArrayLike` includes Python's numbers, which PyTorch's signature has to spell out.
    if (
        len({re.sub(r"\s|,(?=\n\))", "", text.replace("float | Array", "Array")) for text in shown})
        == 1
    ):
        return shown[-1]
    name = heading.rpartition(".")[2]
    return "\n".join(signature_of(f"{module}.{name}", each) for module, each in definitions.items())


def sections(docstring):
    """Each part of a docstring as `(title, text)`. Running text has the title ""."""
    parts = re.split(r"(?m)^([A-Z][\w ]*):\n((?: {4}.*\n?)(?: {4}.*\n?|\n)*)", docstring)
    titles, texts = ["", *parts[1::3]], parts[2::3]
    found = [("", parts[0])]
    for title, text, after in zip(titles[1:], texts, parts[3::3], strict=True):
        found += [(title, textwrap.dedent(text)), ("", after)]
    return [(title, text.strip("\n")) for title, text in found if text.strip()]


def merged(label, docstrings):
    """The sections that the docstrings of one name share, and then those of each package."""
    each = [sections(docstring) for docstring in dict.fromkeys(docstrings)]
    shared = [[part for part in parts if part[0] not in OWN_SECTIONS] for parts in each]
    if shared[0] != shared[-1]:
        lines = ["\n".join(f"{t}\n{text}" for t, text in parts).splitlines() for parts in shared]
        difference = "\n".join(difflib.unified_diff(*lines, *PACKAGES, lineterm=""))
        sys.exit(f"the docstrings of {label} differ outside {OWN_SECTIONS}:\n{difference}")
    own = {t: [text for parts in each for title, text in parts if title == t] for t in OWN_SECTIONS}
    return shared[0] + [(title, "\n\n".join(texts)) for title, texts in own.items() if texts]


def arguments(text):
    """The items of a section such as `Args:`, each as its names and its description."""
    items = [item.partition(": ") for item in re.split(r"\n(?=\S)", text)]
    return [(names.split(", "), description) for names, _, description in items]


def markdown(title, text):
    if not title:
        return text
    if title == "Example":
        return f"```pycon\n{text}\n```"
    if title not in ("Args", "Call", "Fields", "Raises"):
        return f"**{title}:** {text}"
    items = [
        f"- {', '.join(f'`{name}`' for name in names)}: {re.sub('(?m)^ {4}', '  ', description)}"
        for names, description in arguments(text)
    ]
    label = {"Args": "Arguments", "Call": "Arguments of a call"}.get(title, title)
    return "\n".join([f"**{label}**", "", *items])


def anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def linked(text, headings):
    """`text` with a link at the first mention of each of these headings."""
    left = set(headings)

    def link(match):
        if match[1] not in left:
            return match[0]
        left.remove(match[1])
        return f"[{match[0]}](#{anchor(match[1])})"

    return re.sub(r"(?s)```.*?```|\[`[^`]*`\]|`([^`]*)`", link, text)


def describe(entry, headings):
    nodes = [definition.node for definition in entry.definitions.values()]
    if not all(docstrings := [ast.get_docstring(node) for node in nodes]):
        sys.exit(f"{entry.heading} has no docstring")
    parts = merged(entry.heading, docstrings)
    if notes := [f"{f.target.id}: {note}" for f, note in fields(nodes[0]) if note]:
        parts.insert(1, ("Fields", "\n".join(notes)))
    signature = signatures(entry)
    local = {entry.heading, *re.findall(r"(\w+):", signature)}  # an argument may be a namesake
    text = linked("\n\n".join(markdown(*part) for part in parts), headings - local)
    return f"### `{entry.heading}`\n\n```python\n{signature}\n```\n\n{text}"


def opening(modules, headings):
    """The docstring that these modules share, without its first line."""
    bodies = [ast.get_docstring(tree(module)).partition("\n")[2] for module in modules]
    parts = merged(" and ".join(modules), bodies) if modules else []
    return linked("\n\n".join(markdown(*part) for part in parts), headings)


INTRODUCTION = """\
<!-- Generated from the docstrings by `python -m tools.make_reference`. Do not edit it here. -->

# Reference

This page lists every public function and class, with the text that `help()` and your editor show.
A name without a package, such as `gelu` or `moe.route`, is in both `jaxact` and `torchact`, and
`hf` is `torchact.hf`. In a signature that stands for both packages, `Array` is a JAX array or a
PyTorch tensor, and `DType` is that framework's dtype. A PyTorch or Flax module has two signatures:
its constructor, and then the call of a `module` that was built with it. An example that is
shown for one package only, of a name that is in both, works the same way in the other.
[Reproduce results](numerics.md) has the accuracy bounds, and says when both packages give equal
bits."""


def page():
    entries = topics()
    headings = {entry.heading for own in entries.values() for entry in own}
    index = ["| Topic | Names |", "| --- | --- |"]
    for topic, own in entries.items():
        names = [f"[`{e.heading.rpartition('.')[2]}`](#{anchor(e.heading)})" for e in own]
        index.append(f"| [{topic}](#{anchor(topic)}) | {', '.join(names)} |")
    blocks = [INTRODUCTION, "\n".join(index), opening(PACKAGES, headings)]
    for topic, own in entries.items():
        blocks += [f"## {topic}", opening(OPENINGS.get(topic, ()), headings)]
        blocks += [describe(entry, headings) for entry in own]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
