"""Measure jaxact and torchact against the baselines, and write the results as JSON."""

from __future__ import annotations

import argparse
import datetime
import importlib.metadata
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

import shared_kernels
from benchmarks import runner, tables
from benchmarks.finetune import tasks as finetune
from benchmarks.suites import GRID, SUITES

PACKAGES = "jax jax-triton flax torch triton transformers peft liger-kernel torchao tokamax"


def get_environment(suite: str) -> dict[str, str]:
    installed = {
        d.name.replace("_", "-"): d.version
        for d in reversed(list(importlib.metadata.distributions()))
    }
    versions = {name: installed[name] for name in PACKAGES.split() if name in installed}
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    device = cpu if suite == "cpu" else torch.cuda.get_device_name()
    metadata = {"device": device, "date": str(datetime.date.today())}
    return {**metadata, "twinact": shared_kernels.__version__, **versions}


def merge_rows(
    suite: dict[str, Any] | None, environment: dict[str, str], rows: list[dict[str, Any]]
) -> dict[str, Any]:
    """Add `rows` to the stored suite `finetune`. Rows of another device or version are dropped."""
    if suite and suite["environment"] | {"date": environment["date"]} == environment:
        rows = [*suite["results"], *rows]
    by_key = {tuple(row[field] for field in finetune.ROW_KEY): row for row in rows}
    return {"environment": environment, "results": list(by_key.values())}


def main() -> int:
    suites = {**SUITES, "grid": GRID}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(suites)} (default: all but grid)",
    )
    parser.add_argument("--output", type=Path, help="a results file; its other suites are kept")
    parser.add_argument(
        "--partial", action="store_true", help="store a suite even if some of its tasks fail"
    )
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    for stage in ("prepare", "measure"):
        parser.add_argument(
            f"--{stage}-timeout", type=float, metavar="SECONDS", help="the limit for each task"
        )
    finetune.add_arguments(parser)
    options = parser.parse_args()
    suites["finetune"] = finetune.select_tasks(
        options.jobs, options.implementations, options.layouts, options.ranks
    )
    if unknown := set(options.suites) - set(suites):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {', '.join(suites)}")
    if options.suites != ["cpu"] and not torch.cuda.is_available():
        parser.error("every suite but cpu needs a CUDA device")
    stored = (
        json.loads(options.output.read_text()) if options.output and options.output.exists() else {}
    )

    names = options.suites or list(SUITES)
    tasks = [(name, task) for name in names for task in suites[name]]
    results: dict[int, Any] = {}
    timeouts, start = (options.prepare_timeout, options.measure_timeout), time.monotonic()
    for i, result in runner.run_tasks([task for _, task in tasks], options.workers, *timeouts):
        name, task = tasks[i]
        print(f"after {time.monotonic() - start:.0f} s:", flush=True)
        if isinstance(result, BaseException):
            print(f"FAILED {task}", *traceback.format_exception(result), file=sys.stderr)
            continue
        results[i] = result if isinstance(result, list) else [result]
        print(*map(json.dumps, results[i]), sep="\n", flush=True)
        suite = [
            results.get(j, []) for j, (suite_name, _) in enumerate(tasks) if suite_name == name
        ]
        if name == "finetune":
            stored[name] = merge_rows(stored.get(name), get_environment(name), results[i])
        elif options.partial or all(suite):
            rows = [row for task_rows in suite for row in task_rows]
            stored[name] = {"environment": get_environment(name), "results": rows}
        if options.output:
            options.output.write_text(json.dumps(stored, indent=1) + "\n")
    rows = stored.get("finetune", {}).get("results", []) if "finetune" in names else []
    if rows:
        print(tables.format_finetune(rows))
    return len(results) < len(tasks) or any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
