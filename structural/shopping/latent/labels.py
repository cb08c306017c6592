"""Between users' labels and arrays."""

from typing import Any

import numpy as np
import pandas as pd

from structural.errors import DataError
from structural.results.table import Table
from structural.shopping.keys import positions
from structural.tables.frames import position


def located(wanted: Any, known: pd.Index, kind: str, asker: str, *, allow_none: bool = False) -> np.ndarray:
    """The distinct positions of one label or of several, in the order given."""
    labels = list(wanted) if pd.api.types.is_list_like(wanted) else [wanted]
    if not labels and not allow_none:
        raise DataError(f"{asker} is empty. Name at least one {kind}.")
    found = positions(pd.Index(labels), known) if labels else []
    found = [at if at >= 0 else position(label, known, kind, asker) for at, label in zip(found, labels, strict=True)]
    return pd.unique(np.array(found, int))


def table_of_draws(quantity: str, draws: np.ndarray, rows: pd.Index, columns: pd.Index | None = None) -> Table:
    """The means of `draws[draw, row, column]`. Without `columns` there is one, named after the quantity."""
    frame = pd.DataFrame(draws.mean(axis=0, dtype=float), rows, [quantity] if columns is None else columns)
    return Table.of(quantity, frame, lambda: draws)
