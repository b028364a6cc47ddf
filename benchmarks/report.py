"""Write the tables of the README and docs/benchmarks.md, and the charts, from results.json."""

from __future__ import annotations

import collections
import json
import re
from pathlib import Path
from typing import Any

from benchmarks.tables import TABLES

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"


def _format_environments(stored: dict[str, Any]) -> str:
    """A line for each device, date and twinact version, with its suites; then the libraries."""
    suites = collections.defaultdict(list)
    libraries = {kind: collections.defaultdict(set) for kind in ("GPU", "CPU")}
    for name, suite in stored.items():
        versions = dict(suite["environment"])
        device, date, twinact = (versions.pop(key) for key in ("device", "date", "twinact"))
        suites[f"twinact {twinact} on {device}, {date}"].append(f"`{name}`")
        for library, version in versions.items():
            libraries["CPU" if name == "cpu" else "GPU"][library].add(version)
    lines = suites | {
        f"Libraries on the {kind}": [f"{k} {' or '.join(sorted(v))}" for k, v in each.items()]
        for kind, each in libraries.items()
    }
    return "\n".join(f"- {label}: {', '.join(items)}." for label, items in lines.items() if items)


def render_page(text: str, stored: dict[str, Any]) -> str:
    """`text` with each `<!-- name -->` ... `<!-- end -->` block filled in."""

    def render_block(match: re.Match[str]) -> str:
        if match[1] == "environment":
            body = _format_environments(stored)
        else:
            suites, table = TABLES[match[1]]
            rows = [
                row for name in suites.split() if name in stored for row in stored[name]["results"]
            ]
            body = table(rows) if rows else "Not measured yet."
        return f"<!-- {match[1]} -->\n{body}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", render_block, text, flags=re.DOTALL)


if __name__ == "__main__":
    from benchmarks.chart import CHARTS

    results = json.loads(RESULTS.read_text())
    for path in PAGES:
        path.write_text(render_page(path.read_text(encoding="utf-8"), results), encoding="utf-8")
    for name, (suite, draw) in CHARTS.items():
        if suite in results:
            draw(results[suite], ROOT / "docs" / name)
