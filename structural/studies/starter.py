"""`structural init`."""

from importlib.resources import files
from pathlib import Path

from structural import datasets
from structural.errors import DataError, listing


def write_starter(folder: Path) -> Path:
    study, sample = folder / "study.toml", folder / "coffee.csv"
    if taken := [str(path) for path in (study, sample) if path.exists()]:
        raise DataError(f"{listing(taken)} already exists, and is left as it is. Choose another folder.")
    table = datasets.coffee()
    folder.mkdir(parents=True, exist_ok=True)
    table.to_csv(sample, index=False)
    study.write_bytes((files("structural.studies") / "starter.toml").read_bytes())
    return study
