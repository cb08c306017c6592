"""Write a study's files so that a failure leaves those of an earlier run whole."""

import hashlib
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from structural.errors import DataError
from structural.storage import save
from structural.studies.report import render_report
from structural.studies.results import Results
from structural.tables.spreadsheet import write_csv

_FIT, _REPORT = "fit.structural", "report.html"
# Lists a run's files, so that the next run can remove those it does not write: a stale table looks like a fresh one.
LISTING = ".written"


def require_writable(
    folder: Path, inputs: Sequence[Path], names: Sequence[str] = ("estimates.csv", _FIT, _REPORT)
) -> None:
    if folder.exists() and not folder.is_dir():
        raise DataError(f"--out must be a folder, but {str(folder)!r} is a file.")
    for path in (folder / name for name in names):
        if path.is_dir() or _is_among(path, inputs):
            raise DataError(f"The study would overwrite {str(path)!r}, which is not its output. Choose another --out.")


def write_results(results: Results, folder: Path, inputs: Sequence[Path]) -> None:
    tables, report = results.tables(), render_report(results)
    names = [*tables, _FIT, _REPORT]
    require_writable(folder, inputs, names)
    folder.mkdir(parents=True, exist_ok=True)
    stale = [path for path in _untouched_output(folder) if path.name not in names and not _is_among(path, inputs)]
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as name:
        staging = Path(name)
        for file, table in tables.items():
            write_csv(table, staging / file)
        save(results.fit.result, staging / _FIT)
        (staging / _REPORT).write_text(report, encoding="utf-8")
        (staging / LISTING).write_text("".join(f"{_stamp(staging / file)}\n" for file in tables), encoding="utf-8")
        with _uninterrupted():
            for path in stale:
                path.unlink()
            for file in (*names, LISTING):
                (staging / file).replace(folder / file)


def _untouched_output(folder: Path) -> list[Path]:
    """The tables of the last run that nobody has edited since."""
    listed = (folder / LISTING).read_text(encoding="utf-8").splitlines() if (folder / LISTING).is_file() else []
    names = {line.partition(" ")[2] for line in listed}
    return [path for path in folder.glob("*.csv") if path.name in names and _stamp(path) in listed]


def _stamp(path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()} {path.name}"


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return any(path.resolve() == other.resolve() for other in others)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A few renames take microseconds; stopping between them would mix two runs' files."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
