"""CSV, Excel, Parquet and Stata files, as people save them."""

import csv
import functools
import io
import math
import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow  # type: ignore[import-untyped]

from structural.errors import DataError, listing, require_one_of
from structural.tables.frames import as_frame, column_name, position
from structural.tables.values import MISSING

_SEPARATORS = (";", "\t", "|", ",")
_NUMBER = {
    ".": r"[-+]?(\d+\.?\d*|\.\d+|[1-9]\d{0,2}([,' ]\d{3})+(\.\d*)?)(e[-+]?\d+)?",
    ",": r"[-+]?(\d+,?\d*|,\d+|[1-9]\d{0,2}([.' ]\d{3})+(,\d*)?)(e[-+]?\d+)?",
}
# As a program writes numbers: nothing to clean, and no code.
_PLAIN = r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]?\d+)?"


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    codes: str | Sequence[str] = (),
) -> pd.DataFrame:
    """Read a `.csv`, `.tsv`, `.txt`, `.xlsx`, `.parquet` or `.dta` file into a pandas frame.

    Commas, semicolons, tabs or bars may separate a text file. Blank rows, title rows above the header and
    stray spaces are passed over. The index of a text file or a sheet is the row's number in the file, so
    later errors point at the right line.

    Args:
        path: The file.
        sheet: The Excel sheet; needed only if several hold data.
        decimal: `"."` or `","`; needed only if the numbers leave it open, as `1,234` does.
        encoding: Of a text file, such as `"cp1252"` or `"utf-16"`.
        codes: Columns of a text file or a sheet to keep as written, though they look like numbers.
    """
    path = Path(path)
    require_one_of("decimal", decimal, (None, ".", ","))
    if not path.is_file():
        raise DataError(f"There is no file {str(path)!r}. Check the path.")
    kind = path.suffix.lower()
    try:
        if kind in (".parquet", ".pq"):
            return as_frame(pd.read_parquet(path))
        if kind == ".dta":
            return as_frame(pd.read_stata(path))
        if kind in (".xlsx", ".xlsm"):
            return _typed(_below_header(_sheet_cells(path, sheet).map(_without_mark)), codes, decimal, None)
        if kind in (".csv", ".tsv", ".txt"):
            cells, separator = _text_cells(path.read_text(encoding=encoding))
            return _typed(_below_header(cells), codes, decimal, "." if separator == "," else None)
    except DataError as error:
        raise DataError(f"{path.name}: {error}") from None
    except UnicodeError as error:
        raise DataError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text ({error}). Save it as 'CSV UTF-8', "
            "or name its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None
    except (ValueError, LookupError, OSError, csv.Error, zipfile.BadZipFile) as error:
        raise DataError(f"{path.name} cannot be read as a {kind} file: {str(error).strip()}") from error
    raise DataError(f"{path.name} is of no known kind. Save it as .csv, .tsv, .txt, .xlsx, .parquet or .dta.")


def _text_cells(text: str) -> tuple[pd.DataFrame, str]:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    head = list(islice(io.StringIO(text), 200))

    def widths(separator: str) -> list[int]:
        return [len(row) for row in csv.reader(head, delimiter=separator, skipinitialspace=True)]

    def consistency(separator: str) -> tuple[int, int]:
        counts = Counter(width for width in widths(separator) if width > 1)
        return max(((rows, width) for width, rows in counts.items()), default=(0, 0))

    separator = max(_SEPARATORS, key=consistency)
    if consistency(separator)[0] == 0:
        raise DataError("No line has several columns. Separate them with commas, semicolons or tabs.")
    cells = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        header=None,
        names=range(max(widths(separator))),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return cells, separator


def _sheet_cells(path: Path, sheet: str | None) -> pd.DataFrame:
    read = functools.partial(pd.read_excel, path, header=None, dtype=object, na_filter=False, engine="openpyxl")
    sheets = read(sheet_name=None, engine_kwargs={"data_only": False})
    if sheet is not None:
        name = list(sheets)[position(sheet, sheets, "sheet", "sheet=")]
    elif len(tables := [name for name, cells in sheets.items() if min(cells.shape) > 1]) == 1:
        name = tables[0]
    else:
        raise DataError(f"{len(tables)} of the sheets {listing(sheets)} hold a table. Name one with sheet=.")
    written = sheets[name]
    formulas = written.map(_is_formula).to_numpy(bool)
    if not formulas.any():
        return written
    values = read(sheet_name=name).reindex_like(written).fillna("")
    # A program that writes formulas cannot work them out, and leaves every result blank or zero.
    if values.isin(["", 0]).to_numpy()[formulas].all():
        raise DataError(
            f"The formulas in row {listing(written.index[formulas.any(axis=1)] + 1)} have no saved results, or only "
            "zeros. Open the file in a spreadsheet, and save it with the formulas replaced by their values."
        )
    return values


def _is_formula(cell: object) -> bool:
    return cell.startswith("=") if isinstance(cell, str) else type(cell).__module__ == "openpyxl.worksheet.formula"


def _without_mark(cell: object) -> object:
    """A number cell as `525e-2`, so that the decimal mark of the sheet's text cells cannot change its value."""
    if not isinstance(cell, float) or not math.isfinite(cell):
        return cell
    sign, digits, exponent = Decimal(repr(cell)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def _below_header(cells: pd.DataFrame) -> pd.DataFrame:
    """The table under the first row that is about as wide as the data."""
    cells = cells.fillna("").astype(str).apply(lambda column: column.str.strip())
    cells.index += 1
    filled = cells != ""
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    if len(cells) < 2:
        raise DataError("There are no rows of data under a header.")
    width = (cells.head(200) != "").sum(axis=1)
    # A header may lack one name: that of the row numbers, which pandas and R write without it.
    wide = width >= max(2, width.median() - 1)
    header_row = wide.idxmax()
    header, body = cells.loc[header_row], cells.loc[header_row + 1 :]
    if header[header != ""].str.fullmatch(_NUMBER["."]).mean() > 0.5:
        raise DataError(f"Row {header_row} should name the columns, but holds numbers. Add a header row.")
    used = (body != "").any()
    if (unnamed := (header == "") & used & (header.index != header.index[0])).any():
        rows = body.index[(body.loc[:, unnamed] != "").any(axis=1)]
        raise DataError(
            f"Row {listing(rows)} has more values than the header in row {header_row} has names. "
            "Name every column, and put quotes around any value that contains the separator."
        )
    kept = (header != "") | used
    body = body.loc[:, kept].set_axis(header[kept].replace("", "row"), axis=1)
    if (repeats := (body == header[kept].to_numpy()).all(axis=1)).any():
        raise DataError(f"The header appears again in row {listing(body.index[repeats])}. Remove these rows.")
    _refuse_second_header(body, header_row)
    return as_frame(body)


def _refuse_second_header(body: pd.DataFrame, header_row: int) -> None:
    """A title with a comma is as wide as a table of two columns, and would push the real header into the data."""
    head = body.head(200).apply(lambda column: column.str.lower())
    numbers, blank = head.apply(lambda column: column.str.fullmatch("|".join(_NUMBER.values()))), head.isin(MISSING)
    numeric = ((numbers | blank).iloc[1:].all() & numbers.iloc[1:].any()).to_numpy()
    words = head.iloc[0].str.contains(r"^[^\W\d]") & ~blank.iloc[0] & ~head.iloc[0].isin(("inf", "infinity"))
    if numeric.any() and words[numeric].all():
        raise DataError(
            f"Rows {header_row} and {body.index[0]} both look like headers: each has text above every column of "
            "numbers. Remove the title or the units, so that one row names the columns."
        )


def _typed(
    table: pd.DataFrame, codes: str | Sequence[str], decimal: str | None, usual_decimal: str | None
) -> pd.DataFrame:
    """Turn each column whose values are all numbers into numbers; leave the rest as text."""
    kept = {column_name(table, name, "codes=") for name in ([codes] if isinstance(codes, str) else codes)}
    cleaned, readings, plain = {}, {}, set()
    for name, column in table.items():
        if name not in kept and decimal != "," and _all_match(column, _PLAIN):
            plain.add(name)
            cleaned[name], readings[name] = column, ["."] + [","] * (not decimal and _all_match(column, _NUMBER[","]))
            continue
        text = column.str.lower().str.replace("[\xa0\u202f]", " ", regex=True).str.replace("\u2212", "-")
        cleaned[name] = text.where(~text.isin(MISSING))
        present = cleaned[name].dropna()
        # A leading zero marks a code such as 007, which must stay apart from 7.
        is_code = name in kept or present.str.fullmatch(r"0\d+|\d{16,}").any()
        marks = [] if is_code else [decimal] if decimal else list(_NUMBER)
        readings[name] = [mark for mark in marks if _all_match(present, _NUMBER[mark])]
    settled = {marks[0] for marks in readings.values() if len(marks) == 1}

    typed = {}
    for name, marks in readings.items():
        text = cleaned[name]
        if not marks:
            typed[name] = table[name].where(table[name] != "")
            continue
        mark = marks[0]
        if len(marks) == 2 and (marked := text[text.str.contains("[.,]", na=False)]).size:
            # The other columns decide, unless they contradict what the kind of file suggests.
            candidates = settled | ({usual_decimal} if usual_decimal else set())
            if len(candidates) == 1 and (settled or not marked.str.contains(",").any()):
                mark = candidates.pop()
            else:
                raise DataError(
                    f"Column {name!r} holds values such as {marked.iloc[0]!r} (row {marked.index[0]}), where the "
                    "mark could separate decimals or thousands. Say which with decimal='.' or decimal=','."
                )
        if name not in plain or mark == ",":
            text = text.str.replace("[' ,]" if mark == "." else "[' .]", "", regex=True).str.replace(",", ".")
        typed[name] = _numbers(text)
    return pd.DataFrame(typed)


def _all_match(text: pd.Series, pattern: str) -> bool:
    """Most columns that fail do so in their first rows."""
    return bool(text.head(100).str.fullmatch(pattern).all() and text.str.fullmatch(pattern).all())


def _numbers(text: pd.Series) -> pd.Series:
    kind = "int64" if _all_match(text, r"-?\d+") and not text.isna().any() else "float64"
    if kind == "float64" and _differ_by_zeros(text):
        return text
    # Arrow parses a whole column at once, where NumPy would take a Python string at a time.
    return pd.Series(np.array(pyarrow.array(text).cast(kind)), text.index)


def _differ_by_zeros(text: pd.Series) -> bool:
    """Whether it holds both 1.1 and 1.10, say. As text, they stay two labels and still serve as one number."""
    if not text[text.str.endswith("0")].str.fullmatch(r"\d+\.\d+").any():
        return False
    spellings = text.dropna().drop_duplicates()
    return bool(spellings[spellings.str.fullmatch(r"\d+\.\d+")].str.rstrip("0").duplicated().any())
