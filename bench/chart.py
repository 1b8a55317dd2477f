"""Draws docs/speed.svg from the table of whole models in docs/benchmarks.md."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABEL_WIDTH, UNIT_WIDTH, ROW_HEIGHT, TOP = 110, 150, 22, 34


def speed_ups() -> dict[str, float]:
    table = (DOCS / "benchmarks.md").read_text().split("## Whole models")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", table, re.MULTILINE)
    return {name: float(theirs) / float(ours) for name, ours, theirs in rows}


def bar(row: int, name: str, ratio: float) -> str:
    y, width = TOP + row * ROW_HEIGHT, round(ratio * UNIT_WIDTH)
    colour = "#2a7f62" if ratio >= 1 else "#b5651d"
    return (
        f'<text x="{LABEL_WIDTH - 8}" y="{y + 13}" text-anchor="end">{name}</text>'
        f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="16" fill="{colour}"/>'
        f'<text x="{LABEL_WIDTH + max(width, UNIT_WIDTH) + 6}" y="{y + 13}">{ratio:.2f}x</text>'
    )


def chart() -> str:
    ratios = sorted(speed_ups().items(), key=lambda row: -row[1])
    width = LABEL_WIDTH + round(ratios[0][1] * UNIT_WIDTH) + 60
    height, parity = TOP + len(ratios) * ROW_HEIGHT + 6, LABEL_WIDTH + UNIT_WIDTH
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABEL_WIDTH}" y="20">Speed-up over torch.compile, fp16 on an H100</text>',
        *(bar(row, name, ratio) for row, (name, ratio) in enumerate(ratios)),
        f'<path d="M{parity} {TOP - 4}V{height - 6}" stroke="black" stroke-dasharray="3"/>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
