"""CSV output in which labels stay text."""

from pathlib import Path
from typing import Any

import pandas as pd


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` with its index. A label that a spreadsheet would run as a formula gets a leading apostrophe."""
    flat = table.reset_index().map(_inert).rename(columns=_inert)
    # The byte-order mark is how Excel knows that accented labels are UTF-8.
    flat.to_csv(path, index=False, encoding="utf-8-sig")


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if is_formula else cell
