"""The table, to which several processes add."""

ALREADY_SHOWN = 3
"""The exit status of a process whose rows say what is wrong."""


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
