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
from structural.studies.answers import headline
from structural.studies.study import Results


def render_report(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("structural.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, picture=_picture, rows=_rows, headline=headline)
    return environment.get_template("report.html").render(results=results, version=structural.__version__)


def _number(value: float) -> str:
    return "\N{EN DASH}" if np.isnan(value) else format_number(value + 0.0).replace("-", "\N{MINUS SIGN}")


def _picture(result: Any, level: float) -> str:
    figure, image = result.plot(level), io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    pyplot.close(figure)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _rows(table: pd.DataFrame) -> list[tuple[list[str], list[float]]]:
    """Each row's labels and values. An outer label that repeats the one above is left blank."""
    labels = table.index.to_frame(index=False).astype(str)
    if labels.shape[1] > 1:
        outer = labels.iloc[:, 0]
        labels.iloc[:, 0] = outer.where(outer != outer.shift(), "")
    return list(zip(labels.to_numpy().tolist(), table.to_numpy().tolist(), strict=True))
