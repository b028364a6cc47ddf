"""From the rows of the results file to Markdown tables."""

from __future__ import annotations

import collections
import functools
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Row = dict[str, Any]
Rows = Sequence[Row]

PACKAGES = ("torchact", "jaxact")
BASELINES = ("eager", "torch.compile", "XLA", "Liger")


def _format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _best_time(times: dict[str, float], name: str) -> float | None:
    """An implementation's time at the best of its settings, such as "XLA stored, rbg"."""
    return min((time for label, time in times.items() if label.startswith(name)), default=None)


def _format_change(stock: float, twinact: float) -> str:
    return f"{stock:.0f} → {twinact:.0f}, {twinact / stock:.2f}"


def _operation_label(row: Row) -> str:
    """The operation's name without its layout. All unfused activations share one label."""
    name = re.sub(r" \(\w+\)", "", row["operation"])
    is_alone = "rows" in row and name == row["operation"] and "+" not in name
    return "an activation alone" if is_alone else name


def _floor_ratios(rows: Rows, name: str) -> list[float]:
    return [time / row["floor"] for row in rows if (time := _best_time(row["time"], name))]


def _group_by_operation(results: Rows) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in results:
        if row["floor"]:
            groups[_operation_label(row)].append(row)
    return groups


def format_kernels(results: Rows) -> str:
    """The median and the worst multiple of the floor."""

    def format_cell(rows: Rows, name: str) -> str:
        selected = _floor_ratios(rows, name)
        figures = [statistics.median(selected), max(selected)][: len(selected)] if selected else []
        return " / ".join(f"{figure:.2f}" for figure in figures)

    lines = (
        [operation, len(rows), *(format_cell(rows, name) for name in (*PACKAGES, *BASELINES))]
        for operation, rows in _group_by_operation(results).items()
    )
    return _format_table(["operation", "cases", *PACKAGES, *BASELINES], lines)


def format_cases(results: Rows, microseconds: bool = False) -> str:
    """For each case, the time of the slower package and of the fastest baseline."""

    def format_row(row: Row) -> list[Any]:
        times, unit = row["time"], 1 if microseconds else row["floor"]
        twinact = max(times[name] for name in PACKAGES if name in times)
        time, baseline = min(
            (time, name) for name in BASELINES if (time := _best_time(times, name))
        )
        shape = " × ".join(str(row[key]) for key in ("rows", "width") if key in row)
        digits = 1 if microseconds else 2
        figures = (f"{figure / unit:.{digits}f}" for figure in (twinact, time))
        return [row["operation"], shape, *figures, baseline]

    return _format_table(
        ["operation", "shape or width", "twinact", "best baseline", ""], map(format_row, results)
    )


def format_route(results: Rows) -> str:
    (times,) = (row["time"] for row in results if row["operation"] == "route")
    return f"`route` takes {times['torchact']} µs, and a sort in PyTorch {times['eager']}."


def format_saved_bytes(results: Rows) -> str:
    names = (*PACKAGES, "eager", "torch.compile", "XLA stored")
    lines = (
        [row["operation"], *(round(row["saved_bytes"][name] / 2**20) for name in names)]
        for row in results
        if row["operation"].startswith("bias") or row["operation"] == "relu"
    )
    return _format_table(["operation", *names], lines)


def _workload_label(row: Row) -> str:
    return row.get("work") or " × ".join(map(str, row["tokens"]))


def format_steps(variants: Sequence[str], results: Rows) -> str:
    """A row for each task, and a column for each variant."""
    units = {"time": 1e3, "kernel_time": 1e3, "peak_bytes": 2**30}
    variants = [v for v in variants if any(v in row["time"] for row in results)]

    def format_cell(row: Row, variant: str) -> str:
        keys = [key for key in units if variant in row.get(key, ())]
        return ", ".join(f"{row[key][variant] / units[key]:.1f}" for key in keys)

    lines = (
        [row["model"], _workload_label(row), *(format_cell(row, v) for v in variants)]
        for row in results
    )
    return _format_table(["wall ms, GPU ms, GiB", "tokens", *variants], lines)


HEADLINE = {
    "stock": "Stock",
    "compiled": "`torch.compile`",
    "liger": "Liger-Kernel",
    "unsloth": "Unsloth",
    "twinact": "twinact",
    "twinact-graphs": "twinact with CUDA graphs",
}


def select_headline_rows(results: Rows) -> dict[str, dict[str, Row]]:
    """For each job, the row with the least wall time of each implementation in `HEADLINE`.

    Stock and twinact get padded batches. A peer counts with any layout, with or without graphs.
    """
    selected: dict[str, dict[str, Row]] = collections.defaultdict(dict)
    for row in sorted((row for row in results if "time" in row), key=lambda row: -row["time"]):
        name = row["implementation"]
        is_peer = not name.startswith(("stock", "twinact"))
        name = name.removesuffix("-graphs") if is_peer else name
        if (
            name in HEADLINE
            and row["rank"] in (16, None)
            and (is_peer or row["layout"] == "padded")
        ):
            selected[row["job"]][name] = row
    return dict(sorted(selected.items(), reverse=True))


def format_finetune_headline(results: Rows) -> str:
    """The wall time of each job, with the fastest in bold."""

    def format_cell(rows: dict[str, Row], name: str) -> str:
        if name not in rows:
            return ""
        is_fastest = rows[name]["time"] == min(row["time"] for row in rows.values())
        return ("**{:.0f} ms**" if is_fastest else "{:.0f} ms").format(rows[name]["time"] / 1000)

    lines = (
        [job, *(format_cell(rows, name) for name in HEADLINE)]
        for job, rows in select_headline_rows(results).items()
    )
    return _format_table(["Job", *HEADLINE.values()], lines)


def format_long_runs(results: Rows) -> str:
    """`results` has the rows of the suites `long_runs` and `finetune`."""
    runs = {(r["job"], r["implementation"]): r for r in results if "capture_count" in r}
    steps = select_headline_rows(results)

    def format_row(job: str) -> list[Any]:
        eager, graphed = runs[job, "twinact"], runs[job, "twinact-graphs"]
        gain = (steps[job]["twinact"]["time"] - steps[job]["twinact-graphs"]["time"]) / 1e6
        sizes = (row["reserved_bytes"].values() for row in (eager, graphed))
        return [
            job,
            ", ".join(map(str, graphed["reserved_bytes"])),
            *(", ".join(f"{size / 2**30:.1f}" for size in each) for each in sizes),
            graphed["capture_count"],
            graphed["capture_seconds"],
            round(graphed["capture_seconds"] / gain),
        ]

    header = ["job", "steps", "GiB without graphs", "with graphs", "captures", "seconds", "pay-off"]
    return _format_table(header, map(format_row, dict.fromkeys(job for job, _ in runs)))


def _format_job_cell(row: Row | None) -> str:
    """Wall ms, GPU ms and peak GiB. The allocator counts a graph's memory only as reserved."""
    if row is None or "failed" in row:
        return "failed" if row else ""
    size = row["reserved_bytes" if row["implementation"].endswith("-graphs") else "peak_bytes"]
    return f"{row['time'] / 1e3:.1f}, {row['kernel_time'] / 1e3:.1f}, {size / 2**30:.1f}"


def format_finetune(results: Rows) -> str:
    """A row for each implementation, layout and other rank, and a column for each job."""
    order = [
        "stock", "compiled", "compiled-graphs", "liger", "unsloth", "unsloth-graphs",
        "unsloth-offload", "twinact-no-unpad", "twinact", "twinact-graphs", "twinact-no-lora",
        "floor",
    ]  # fmt: skip
    jobs = sorted({row["job"] for row in results}, reverse=True)
    groups = collections.defaultdict(dict)
    for row in results:
        rank = 0 if row["rank"] in (16, None) else row["rank"]
        groups[row["layout"], rank, order.index(row["implementation"])][row["job"]] = row
    lines = (
        [
            f"{order[index]}, rank {rank}" if rank else order[index],
            layout,
            *(_format_job_cell(rows.get(job)) for job in jobs),
        ]
        for (layout, rank, index), rows in sorted(groups.items(), key=lambda g: (g[0][1], *g[0]))
    )
    return _format_table(["wall ms, GPU ms, GiB", "batches", *jobs], lines)


def format_trainer(results: Rows) -> str:
    """A table of the runs of `SFTTrainer`, and one of the heads."""
    by_name = {row["implementation"]: row for row in results if "implementation" in row}
    runs = [
        [name, row["trl"], f"{row['samples_per_second']:.1f}", f"{row['time'] / 1e3:.0f}",
         f"{row['losses'][0]:.3f}", f"{row['losses'][-1]:.3f}"]
        for name in ("stock", "unsloth", "twinact") if (row := by_name.get(name))
    ]  # fmt: skip
    heads = [
        [
            "frozen" if row["frozen"] else "trained",
            *(f"{t / 1e3:.1f}" for t in row["time"].values()),
        ]
        for row in results
        if "frozen" in row
    ]
    header = ["", "TRL", "samples per second", "step, ms", "first loss", "last loss"]
    head_header = ["head's weight", "TRL's head, ms", "`linear_log_probs`, ms"]
    return f"{_format_table(header, runs)}\n\n{_format_table(head_header, heads)}"


def format_lora_layers(results: Rows) -> str:
    """A row for each shape, and a column for each dropout probability."""
    cells = collections.defaultdict(dict)
    for row in results:
        times = (_best_time(row["time"], name) for name in ("XLA", "jaxact"))
        shape = "{in_features} → {out_features}".format(**row)
        cells[shape, row["rank"]][row["p"]] = _format_change(*times)
    probabilities = sorted({row["p"] for row in results})
    lines = ([*key, *(each.get(p, "") for p in probabilities)] for key, each in cells.items())
    header = ["inputs → outputs", "rank", *(f"dropout {p}" for p in probabilities)]
    return _format_table(header, lines)


def format_head(results: Rows) -> str:
    def format_cell(row: Row, name: str) -> str:
        if name not in row["time"]:
            return ""
        return f"{row['time'][name] / row['products']:.2f}, {row['peak_bytes'][name] / 2**20:.0f}"

    results = sorted(results, key=lambda row: -len(row["time"]))
    names = sorted(
        results[0]["time"], key=lambda name: (not name.startswith(PACKAGES), name.lower())
    )
    lines = [["the matmuls, ms", *(f"{row['products'] / 1000:.1f}" for row in results)]]
    lines += [[name, *(format_cell(row, name) for row in results)] for name in names]
    return _format_table(
        ["time, MiB", *(" × ".join(map(str, row["shape"])) for row in results)], lines
    )


def format_expert_layers(results: Rows) -> str:
    def format_cell(row: Row, name: str) -> str:
        time, saved_bytes = row["time"][name], row["saved_bytes"][name]
        return (
            f"{time / 1000:.2f}, {time / row['time']['grouped_mm']:.2f}, {saved_bytes / 2**20:.0f}"
        )

    header = ["{choices} of {experts}, {width} → {hidden}".format(**row) for row in results]
    lines = [[name, *(format_cell(row, name) for row in results)] for name in results[0]["time"]]
    lines.append(["rows in a group", *("{} to {}".format(*row["group_sizes"]) for row in results)])
    return _format_table(["ms, multiple, MiB saved", *header], lines)


def format_fp8_steps(results: Rows) -> str:
    return format_steps(
        ("no logits", "fp8", "torchao"), [row for row in results if "fp8" in row["time"]]
    )


def format_fp8_layers(results: Rows) -> str:
    def format_row(row: Row) -> list[str]:
        times = row["time"]
        return [
            "{} → {}".format(*row["widths"]),
            _format_change(times["PyTorch"], times["torchact"]),
            _format_change(times["JAX"], times["jaxact"]),
        ]

    lines = map(format_row, results)
    return _format_table(["inputs → outputs", "PyTorch: µs, ratio", "JAX: µs, ratio"], lines)


def format_fp8_training(results: Rows) -> str:
    last = {(row["seed"], row["fp8"]): [*row["held_out_loss"].values()][-1] for row in results}
    lines = (
        [seed, last[seed, False], loss, f"{loss / last[seed, False] - 1:+.2%}"]
        for (seed, is_fp8), loss in last.items()
        if is_fp8
    )
    return _format_table(["seed", "last held-out loss in bfloat16", "in fp8", "difference"], lines)


def format_blocks(results: Rows) -> str:
    def format_row(row: Row) -> list[Any]:
        stock, twinact = row["time"].values()
        if "package" in row:
            saved_mib = " → ".join(str(round(size / 2**20)) for size in row["wide_bytes"].values())
            activation = "SwiGLU" if row["gated"] else "GELU"
            name = f"`{row['package']}.act_linear`, {activation}: {saved_mib} MiB"
        else:
            name = f"Flax MLP block, dropout {row['p']}"
        return [name, round(stock), round(twinact), f"{twinact / stock:.2f}"]

    return _format_table(["block", "without, µs", "with, µs", "ratio"], map(format_row, results))


def format_chains(results: Rows) -> str:
    lines = (
        [
            row["chain"],
            *row["time"].values(),
            f"{row['time']['torchact'] / row['time']['stock']:.2f}",
        ]
        for row in results
        if "chain" in row
    )
    return _format_table(["call", "stock, µs", "torchact, µs", "ratio"], lines)


def format_by_size(results: Rows) -> str:
    selected = [row for row in results if "both_passes" in row]
    lines = (
        [f"{int(size):,}", *times.values()]
        for row in selected
        for size, times in row["both_passes"].items()
    )
    return _format_table(
        ["elements", *(f"`{name}`" for row in selected for name in row["forward"])], lines
    )


def format_by_length(results: Rows) -> str:
    return "".join(
        f"Both passes of `rms_norm` take {times['known']} µs at a known row count, and "
        f"{times['new']} at a new one: {times['new'] / times['known']:.2f} times as long."
        for row in results
        if (times := row.get("by_length"))
    )


def format_cpu(results: Rows) -> str:
    def format_cell(row: Row | None) -> str:
        pairs = (row[key].values() for key in ("ms", "peak_mib") if row)
        return " / ".join(f"{twinact / stock:.2f}" for stock, twinact in pairs)

    selected, dtypes = (
        {(row["name"], row["dtype"]): row for row in results},
        ("float32", "bfloat16"),
    )
    names = dict.fromkeys(row["name"] for row in results)
    lines = (
        [name, *(format_cell(selected.get((name, dtype))) for dtype in dtypes)] for name in names
    )
    return _format_table(["time / peak memory", *dtypes], lines)


_KERNELS = "operations gated shapes formulas norms rotary experts"
TABLES: dict[str, tuple[str, Callable[[Rows], str]]] = {
    "finetune_headline": ("finetune", format_finetune_headline),
    "long_runs": ("long_runs finetune", format_long_runs),
    "patch_options": (
        "patch_options",
        functools.partial(
            format_steps, ("stock", "patched", "no logits", "unpad", "graphs", "fp8", "fp8, graphs")
        ),
    ),
    "steps": (
        "steps",
        functools.partial(
            format_steps, ("stock", "compiled", "Liger", "patched", "no logits", "recompute")
        ),
    ),
    "models": (
        "models expert_step",
        functools.partial(
            format_steps,
            (
                "stock",
                "stock, chunked loss",
                "optax's loss",
                "jaxact",
                "with recompute",
                "with tokamax",
            ),
        ),
    ),
    "finetune": ("finetune", format_finetune),
    "trainer": ("trainer", format_trainer),
    "lora_layers": ("lora_layers", format_lora_layers),
    "head": ("head", format_head),
    "expert_layers": ("expert_layers", format_expert_layers),
    "fp8_steps": ("steps", format_fp8_steps),
    "fp8_layers": ("fp8_layers", format_fp8_layers),
    "fp8_training": ("fp8_training", format_fp8_training),
    "blocks": ("flax_block recompute", format_blocks),
    "kernels": (_KERNELS, format_kernels),
    "route": ("experts", format_route),
    "saved": ("operations", format_saved_bytes),
    "awkward": ("awkward", format_cases),
    "small": ("small", functools.partial(format_cases, microseconds=True)),
    "chains": ("host", format_chains),
    "by_size": ("host", format_by_size),
    "by_length": ("host", format_by_length),
    "cpu": ("cpu", format_cpu),
}
"""For each table: the suites whose rows it takes, and the function that writes it."""
