"""The benchmark's results as Markdown."""

from statistics import geometric_mean

from .measure import Result

FLOPS_IN_A_MS = 790e9  # about what a large product reaches in cuBLAS on an H100


def cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def error_cell(error: float | None) -> str:
    if isinstance(error, int):
        return f"{error} level{'' if error == 1 else 's'}"
    return cell(error, ".1e")


def pytorch_ms(result: Result) -> float | None:
    return min(filter(None, map(result.pytorch.get, ("graph_ms", "compiled_ms"))), default=None)


def speed_up(result: Result) -> float | None:
    ours, theirs = result.fastinfer.get("medianMs"), pytorch_ms(result)
    return theirs / ours if ours and theirs else None


def as_arch_cells(result: Result) -> dict[str, str]:
    """Memory is that of the activations, over that in the GPU's own plan."""
    cells, own_bytes = {}, result.fastinfer.get("activationBytes")
    for name, summary in result.as_arch.items():
        memory = summary["activationBytes"] / own_bytes if summary and own_bytes else None
        cells[f"As {name}, ms"] = cell(summary.get("medianMs"), ".3f")
        cells[f"{name} target"] = cell(result.as_arch_target_ms.get(name), "g")
        cells[f"{name} error"] = error_cell(summary.get("error"))
        cells[f"{name} memory"] = cell(memory, ".2f")
    return cells


def mode_cells(result: Result) -> dict[str, str]:
    times = dict(result.other_modes_ms)
    if times:
        times["PyTorch noTF32"] = result.pytorch.get("exact_ms")
    return {f"{mode}, ms": cell(ms, ".3f") for mode, ms in times.items()}


def row(result: Result) -> dict[str, str]:
    summary, ratio, flops = result.fastinfer, speed_up(result), result.pytorch.get("flops")
    return {
        "Workload": result.name,
        "fastinfer, ms": cell(summary.get("medianMs"), ".3f") if summary else "refused",
        "PyTorch, ms": cell(pytorch_ms(result), ".3f"),
        "Speed-up": f"{ratio:.2f}x" if ratio else "",
        "Floor, ms": cell(flops and flops / FLOPS_IN_A_MS, ".2f"),
        "Target, ms": cell(result.target_ms, "g"),
        "fp16 error": error_cell(result.fp16_error),
        "Limit": error_cell(result.max_error),
        "noTF32 error": error_cell(result.exact_error),
        "Cold build, s": cell(result.cold_build_s, ".2f"),
        "Warm build, s": cell(summary.get("buildSeconds"), ".2f"),
        "Launches": cell(summary.get("launches"), "d"),
        "Activations, MiB": f"{summary['activationBytes'] / 2**20:.1f}" if summary else "",
        **mode_cells(result),
        **as_arch_cells(result),
    }


def table_lines(rows: list[dict[str, str]]) -> list[str]:
    widths = {title: max(len(title), *(len(cells[title]) for cells in rows)) for title in rows[0]}
    titles = {title: title for title in widths}
    rule = {title: "-" * width for title, width in widths.items()}
    return [
        "| " + " | ".join(cells[title].ljust(width) for title, width in widths.items()) + " |"
        for cells in (titles, rule, *rows)
    ]


def markdown(results: list[Result]) -> str:
    lines = table_lines([row(result) for result in results])
    devices = {result.fastinfer["device"] for result in results if result.fastinfer}
    peers = {f"PyTorch {result.pytorch['version']}" for result in results if result.pytorch}
    lines += ["", ", ".join([*devices, *peers])]
    if ratios := list(filter(None, map(speed_up, results))):
        lines.append(
            f"The geometric mean of {len(ratios)} speed-ups is {geometric_mean(ratios):.2f}x."
        )
    lines += [f"- {result.name}, {problem}" for result in results for problem in result.problems]
    return "\n".join(lines)
