"""Figures with limits, as the rows of a table."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Figure:
    subject: str
    value: float
    limit: float | None = None

    @property
    def fails(self) -> bool:
        return self.limit is not None and self.value > self.limit

    def __str__(self) -> str:
        return f"**{self.value:.4g} > {self.limit:.4g}**" if self.fails else f"{self.value:.4g}"


@dataclass
class Row:
    model: str
    figures: list[Figure]
    failure: str = ""
    """Why the last figures are missing."""


def print_table(rows: Iterable[Row]) -> bool:
    """Prints each row as it comes. True if all are whole and within their limits."""
    subjects: list[str] = []
    is_good = True
    for row in rows:
        if len(row.figures) > len(subjects):
            subjects = [figure.subject for figure in row.figures]
            print(f"\n| Model | {' | '.join(subjects)} |\n|---|{'---|' * len(subjects)}")
        cells = [row.model, *map(str, row.figures), *([f"**{row.failure}**"] * bool(row.failure))]
        print(f"| {' | '.join(cells)} |", flush=True)
        is_good &= not row.failure and not any(figure.fails for figure in row.figures)
    return is_good
