"""The self-contained HTML report."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from matplotlib import pyplot

import structural
from structural.results.result import format_number
from structural.studies.results import Results

# What is shown of a long table. Totals come last.
_FIRST_ROWS, _LAST_ROWS = 15, 5


def render_report(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("structural.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, picture=_picture, pieces=_pieces, rows=_rows)
    template = environment.get_template("report.html")
    return template.render(results=results, version=structural.__version__)


def _number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return "\N{EN DASH}" if np.isnan(value) else format_number(value + 0.0).replace("-", "\N{MINUS SIGN}")


def _picture(result: Any, level: float) -> str:
    figure, image = result.plot(level), io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    pyplot.close(figure)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _pieces(table: pd.DataFrame, longest: int) -> list[pd.DataFrame]:
    return [table] if len(table) <= longest else [table.head(_FIRST_ROWS), table.tail(_LAST_ROWS)]


def _label(value: Any) -> str:
    """A point of a grid is rounded. A whole number may be a code or a year, and keeps its digits."""
    return f"{value:.6g}" if isinstance(value, float) and value % 1 and abs(value) < 1e5 else str(value)


def _rows(table: pd.DataFrame) -> list[tuple[list[str], list[Any]]]:
    """Each row's labels and values. An outer label that repeats the one above is left blank."""
    labels = table.index.to_frame(index=False).map(_label)
    if labels.shape[1] > 1:
        outer = labels.iloc[:, 0]
        labels.iloc[:, 0] = outer.where(outer != outer.shift(), "")
    return list(zip(labels.to_numpy().tolist(), table.astype(object).to_numpy().tolist(), strict=True))
