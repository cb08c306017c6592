"""Write a study's files so that a failure leaves those of an earlier run whole."""

import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from structural.errors import DataError
from structural.storage import save
from structural.studies.report import render_report
from structural.studies.study import Results
from structural.tables.spreadsheet import write_csv

FILES = ("estimates.csv", "elasticities.csv", "counterfactuals.csv", "fit.structural", "report.html")


def require_writable(folder: Path, inputs: Sequence[Path]) -> None:
    if folder.exists() and not folder.is_dir():
        raise DataError(f"--out must be a folder, but {str(folder)!r} is a file.")
    for path in (folder / name for name in FILES):
        if path.is_dir() or any(path.resolve() == source.resolve() for source in inputs):
            raise DataError(f"The study would overwrite {str(path)!r}, which is not its output. Choose another --out.")


def write_results(results: Results, folder: Path) -> None:
    """Every run writes the same five files, so none is left over from an earlier one."""
    level = results.level
    summaries = {name: outcome.summary(level) for name, outcome in results.outcomes.items()}
    nothing = pd.DataFrame(index=pd.Index([], name="none"))
    tables = {
        "estimates.csv": results.fit.summary(level),
        "elasticities.csv": nothing if results.elasticities is None else results.elasticities.summary(level),
        "counterfactuals.csv": pd.concat(summaries, names=["name"]) if summaries else nothing,
    }
    report = render_report(results)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as name:
        staging = Path(name)
        for file, table in tables.items():
            write_csv(table, staging / file)
        save(results.fit, staging / "fit.structural")
        (staging / "report.html").write_text(report, encoding="utf-8")
        with _uninterrupted():
            for file in FILES:
                (staging / file).replace(folder / file)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A few renames take microseconds; stopping between them would mix two runs' files."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
