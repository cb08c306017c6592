"""Two published panels of policy changes."""

import os
from pathlib import Path

import pandas as pd

from structural.datasets.downloads import download
from structural.errors import DataError
from structural.tables import read_table

_HOST = "https://raw.githubusercontent.com/"
_COUNTIES = (
    "d2cml-ai/csdid/7ad707385354cb3924b8da94ef7e62a76bf55a4d/data/mpdta.csv",
    "2283bea1221a152420f98dfa20f633c5d054ea51d881115c8cd702a97bcd3167",
)
_STATES = (
    "synth-inference/synthdid/70c1ce3eac58e28c30b67435ca377bb48baa9b8a/data/california_prop99.csv",
    "550d24c2f743507d097692d181bdbbf36c6168a39a0b6fc831cc89d98082f7de",
)

Folder = str | os.PathLike[str] | None


def county_employment(*, folder: Folder = None, cache: Folder = None) -> pd.DataFrame:
    """Teenage employment in 500 US counties, 2003 to 2007 (Callaway and Sant'Anna 2021).

    `first_treated` is the year in which the county's state raised its minimum wage, or 0.

    Args:
        folder: Holds `mpdta.csv`. Left out, the file is downloaded once, which needs the `data` extra.
        cache: Where downloads are kept; by default in the user's cache folder.
    """
    names = {"countyreal": "county", "year": "year", "lemp": "log_employment", "lpop": "log_population"}
    return _read(*_COUNTIES, names | {"first.treat": "first_treated"}, folder, cache)


def proposition_99(*, folder: Folder = None, cache: Folder = None) -> pd.DataFrame:
    """Cigarette `packs` sold per head in 39 US states, 1970 to 2000 (Abadie, Diamond and Hainmueller 2010).

    California's tobacco programme began in 1989.

    Args:
        folder: Holds `california_prop99.csv`. Left out, the file is downloaded once, which needs the `data` extra.
        cache: Where downloads are kept; by default in the user's cache folder.
    """
    return _read(*_STATES, {"State": "state", "Year": "year", "PacksPerCapita": "packs"}, folder, cache)


def _read(source: str, sha256: str, names: dict[str, str], folder: Folder, cache: Folder) -> pd.DataFrame:
    name = Path(source).name
    offline = f"To work offline, pass folder= with {name}."
    table = read_table(download(_HOST + source, sha256, cache, offline) if folder is None else Path(folder) / name)
    if not set(names) <= set(table.columns):
        raise DataError(f"{name} lacks some of the columns {list(names)}. Use the file at {_HOST + source}.")
    return table[list(names)].rename(columns=names)
