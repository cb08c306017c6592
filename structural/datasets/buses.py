"""The buses of Rust (1987), from his raw files, and simulated buses with a known truth."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from structural.datasets.downloads import download
from structural.dynamic import BusEngine
from structural.errors import DataError, listing, require_count, require_one_of

_SOURCE = (
    "https://raw.githubusercontent.com/OpenSourceEconomics/zurcher-data/"
    "d39eb4d6da1cbdcadf7e5594672bb8495e3394b0/data/original_data/"
)
# Each bus's numbers begin with a header. These are positions in it.
_HEADER, _BUS, _REPLACEMENTS, _FIRST_MONTH, _FIRST_YEAR = 11, 0, [5, 8], 9, 10


class _Group(NamedTuple):
    file: str
    buses: int
    months: int
    sha256: str


_GROUPS = {
    1: _Group("g870.asc", 15, 25, "28c565af50b316670ebf3bc21e45b779c743fc93ff5adab375a2296a5a9ca042"),
    2: _Group("rt50.asc", 4, 49, "18281cf711d9ea17cbcae0b17371f3749c46d40f46f2b44bde8bee6360b0f43a"),
    3: _Group("t8h203.asc", 48, 70, "edf9548b8e343991a9d5da514fde260d70b9002d84accfbbbd9c4abc78675684"),
    4: _Group("a530875.asc", 37, 117, "d67a6b7ea23b1b1fa772a22e86930ce79ed2afb9b1f01f546c119349ee7badab"),
}


def rust_buses(
    groups: int | Sequence[int] = (1, 2, 3, 4),
    *,
    folder: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    bin_miles: int = 5000,
) -> pd.DataFrame:
    """Monthly odometer readings and engine replacements of the Madison Metropolitan Bus Company (Rust 1987).

    `mileage` is the miles on the current engine, `state` its bin, and `decision` is 1 on an engine's last reading.
    `increment` is the bins moved into the row. After a replacement it is rounded up, as for Rust's Table IX.

    Args:
        groups: Which of Rust's groups 1 to 4.
        folder: Holds the raw files `g870.asc`, `rt50.asc`, `t8h203.asc` and `a530875.asc`. Left out, they are
            downloaded once, which needs the `data` extra, and checked against their SHA-256 sums at every use.
        cache: Where downloads are kept; by default in the user's cache folder.
        bin_miles: The width of a state.
    """
    wanted = np.ravel(groups).tolist()
    for group in wanted or [None]:
        require_one_of("groups", group, _GROUPS)
    require_count("bin_miles", bin_miles, 1)
    tables = []
    for number in sorted(set(map(int, wanted))):
        group = _GROUPS[number]
        path = _download(group, cache) if folder is None else _find(group, Path(folder))
        tables.append(_months(number, _read(path, group), bin_miles))
    return pd.concat(tables, ignore_index=True)


def simulate_buses(
    buses: int = 100,
    months: int = 120,
    *,
    replacement_cost: float = 10.0,
    maintenance: float = 2.3,
    increments: Sequence[float] = (0.39, 0.60, 0.01),
    states: int = 90,
    discount_factor: float = 0.9999,
    seed: int = 0,
) -> pd.DataFrame:
    """`bus`, `month`, `state` and `decision` from `BusEngine` with linear costs. Every bus starts new."""
    model = BusEngine(states, discount_factor, increments=increments)
    panel = model.simulate({"replacement_cost": replacement_cost, "maintenance": maintenance}, buses, months, seed=seed)
    panel["decision"] = (panel.pop("action") == "replace").astype(int)
    return panel.rename(columns={"unit": "bus", "period": "month"})


def _download(group: _Group, cache: str | os.PathLike[str] | None) -> Path:
    return download(_SOURCE + group.file, group.sha256, cache, "To work offline, pass folder= with the raw files.")


def _find(group: _Group, folder: Path) -> Path:
    # Rust's own archive spells the names in capitals.
    if not (found := [path for path in sorted(folder.glob("*")) if path.name.lower() == group.file]):
        raise DataError(
            f"There is no file {group.file!r} in {str(folder)!r}. Check folder=, or leave it out to download."
        )
    return found[0]


def _read(path: Path, group: _Group) -> np.ndarray:
    """A row per bus. The file is one list of numbers, and may end with DOS's end-of-file mark."""
    name, width = repr(str(path)), _HEADER + group.months
    try:
        numbers = np.array(path.read_text(encoding="utf-8-sig").replace("\x1a", " ").split(), np.int64)
    except (OSError, ValueError, OverflowError) as error:
        raise DataError(f"{name} should be UTF-8 text with only whole numbers ({error}). Use the raw file.") from None
    if numbers.size != group.buses * width:
        raise DataError(
            f"{name} holds {numbers.size:,} numbers, not {width} for each of {group.buses} buses. Use the raw file."
        )
    table = numbers.reshape(group.buses, width)
    falls = (np.diff(table[:, _HEADER:], prepend=0) < 0).any(axis=1)
    if (bad := falls | ~np.isin(table[:, _FIRST_MONTH], range(1, 13))).any():
        raise DataError(
            f"In {name}, the dates or odometer of bus {listing(table[bad, _BUS])} are out of order. Use the raw file."
        )
    return table


def _months(group: int, table: np.ndarray, bin_miles: int) -> pd.DataFrame:
    odometer, replaced_at = table[:, _HEADER:], table[:, None, _REPLACEMENTS]
    engine_from = np.where(odometer[..., None] >= replaced_at, replaced_at, 0).max(axis=2)
    mileage, month = odometer - engine_from, np.arange(odometer.shape[1])
    is_new = np.diff(engine_from) > 0
    steps = np.where(is_new, np.ceil(mileage[:, 1:] / bin_miles), np.diff(mileage // bin_miles))
    first = 12 * (table[:, _FIRST_YEAR] - 70) + table[:, _FIRST_MONTH] - 1
    columns = {
        "group": group,
        "bus": table[:, [_BUS]],
        "month": month,
        "date": (first[:, None] + month).astype("datetime64[M]").astype(str),
        "odometer": odometer,
        "mileage": mileage,
        "state": mileage // bin_miles,
        "increment": np.pad(steps, ((0, 0), (1, 0)), constant_values=np.nan),
        "decision": np.pad(is_new, ((0, 0), (0, 1))).astype(int),
    }
    return pd.DataFrame({name: np.broadcast_to(values, odometer.shape).ravel() for name, values in columns.items()})
