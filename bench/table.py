"""The benchmark's results as Markdown."""

from .measure import Result


def cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def error_cell(error: float | None) -> str:
    if isinstance(error, int):
        return f"{error} level{'' if error == 1 else 's'}"
    return cell(error, ".1e")


def row(result: Result) -> dict[str, str]:
    summary = result.fastinfer
    ours = summary.get("medianMs")
    theirs = min((ms for key, ms in result.pytorch.items() if key.endswith("_ms")), default=None)
    return {
        "Workload": result.name,
        "fastinfer, ms": cell(ours, ".3f") if summary else "refused",
        "PyTorch, ms": cell(theirs, ".3f"),
        "Speed-up": f"{theirs / ours:.2f}x" if ours and theirs else "",
        "Target, ms": cell(result.target_ms, "g"),
        "fp16 error": error_cell(result.fp16_error),
        "Limit": error_cell(result.max_error),
        "noTF32 error": error_cell(result.exact_error),
        "Cold build, s": cell(result.cold_build_s, ".2f"),
        "Warm build, s": cell(summary.get("buildSeconds"), ".2f"),
        "Launches": cell(summary.get("launches"), "d"),
        "Activations, MiB": f"{summary['activationBytes'] / 2**20:.1f}" if summary else "",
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
    lines += [f"- {result.name}, {problem}" for result in results for problem in result.problems]
    return "\n".join(lines)
