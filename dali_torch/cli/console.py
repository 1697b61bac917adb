"""What commands show: results, tables and progress."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dali_torch.errors import DataError, without_queries

BAD_DATA, MISUSE = 1, 2


@dataclass(frozen=True)
class Result:
    facts: dict[str, Any]  # What --json prints.
    lines: list[str]
    code: int = 0


def progress(label: str, total: float, unit: str = "B") -> Any:
    """A bar on standard error, if that is a terminal."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, unit=unit, unit_scale=True, disable=None, leave=False)


def in_bytes(size: float) -> str:
    from tqdm import tqdm

    return f"{size:.0f}B" if size < 1000 else tqdm.format_sizeof(size, "B")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def listed(problems: Iterable[DataError]) -> list[dict[str, Any]]:
    return [
        {"file": each.file and without_queries(each.file), "record": each.record, "cause": without_queries(each.cause)}
        for each in problems
    ]
