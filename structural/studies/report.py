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

_MAX_ROWS = 60


def render_report(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("structural.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, picture=_picture, rows=_rows)
    template = environment.get_template("report.html")
    return template.render(results=results, version=structural.__version__, max_rows=_MAX_ROWS)


def _number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return "\N{EN DASH}" if np.isnan(value) else format_number(value + 0.0).replace("-", "\N{MINUS SIGN}")


def _picture(result: Any, level: float) -> str:
    figure, image = result.plot(level), io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    pyplot.close(figure)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _rows(table: pd.DataFrame) -> list[tuple[list[str], list[Any]]]:
    """Each row's labels and values. An outer label that repeats the one above is left blank."""
    table = table.head(_MAX_ROWS)
    labels = table.index.to_frame(index=False).astype(str)
    if labels.shape[1] > 1:
        outer = labels.iloc[:, 0]
        labels.iloc[:, 0] = outer.where(outer != outer.shift(), "")
    return list(zip(labels.to_numpy().tolist(), table.astype(object).to_numpy().tolist(), strict=True))
