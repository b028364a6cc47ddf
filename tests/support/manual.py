"""The pages of the manual, and the examples on them."""

import re
import textwrap
from typing import NamedTuple

from tests.support.processes import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
_EXAMPLE = re.compile(
    r"^ *```python\n(.*?)^ *```\n(?:\nIt prints:\n\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL
)


class Example(NamedTuple):
    page: str
    line: int
    source: str
    expected_output: str | None
    """The block after it, if the page says "It prints:"."""

    def run(self, scope):
        """Execute the source in `scope`, with the page's line numbers for tracebacks."""
        exec(compile("\n" * self.line + self.source, ROOT / self.page, "exec"), scope)


def find_examples(page):
    """The Python blocks of a page, in order."""
    text = PAGES[page]
    return [
        Example(page, text.count("\n", 0, match.start(1)), textwrap.dedent(match[1]), match[2])
        for match in _EXAMPLE.finditer(text)
    ]


def strip_code_blocks(text):
    """`text` without its code blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", text)
