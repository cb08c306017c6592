"""The result of a design-based estimator: named estimates with a joint covariance."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from structural.errors import DataError, show
from structural.numerics.linear import root, scaled_eigen
from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import COLUMNS, tails
from structural.results.result import Diagnostics, Finding, Result
from structural.results.sentences import interval_words, rounded
from structural.storable import storable
from structural.tables.frames import position

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWS = 4000


def critical_value(level: float, degrees_of_freedom: float | None = None) -> float:
    """How many standard errors a two-sided interval reaches: from Student's t, or the normal without degrees."""
    upper = tails(level)[1]
    return float(special.ndtri(upper) if degrees_of_freedom is None else special.stdtrit(degrees_of_freedom, upper))


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate(Result):
    """One or more estimates with their joint covariance. `estimate` and `std_error` are those of the headline row.

    A subclass whose interval is not the estimate plus or minus so many standard errors overrides `interval` and
    `p_values`; the summary and the plot follow.

    Attributes:
        description: One line that says what was estimated, and how.
        names: A label for each row.
        values: The estimates.
        covariance: Their covariance matrix.
        main: The position of the headline row, which answers the question.
        degrees_of_freedom: For Student's t intervals; None for normal ones.
        observations: How many rows of data were used.
        findings: What was checked.
        assumptions: What must be true, and cannot be checked, for the estimate to mean what it says.
        scores: For an estimate that is an average, each row's contribution to it.
    """

    description: str
    names: tuple[Any, ...]
    values: np.ndarray
    covariance: np.ndarray
    main: int = 0
    degrees_of_freedom: float | None = None
    observations: int | None = None
    findings: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()
    scores: pd.Series | pd.DataFrame | None = None

    def __post_init__(self) -> None:
        size = len(self.names)
        object.__setattr__(self, "names", tuple(self.names))
        object.__setattr__(self, "values", np.array(self.values, np.float64).reshape(size))
        object.__setattr__(self, "covariance", np.array(self.covariance, np.float64).reshape(size, size))

    @property
    def title(self) -> str:
        return self.description + ("" if self.observations is None else f", {self.observations:,} rows")

    @property
    def estimate(self) -> float:
        return float(self.values[self.main])

    @property
    def std_error(self) -> float:
        return float(self.std_errors[self.main])

    @property
    def p_value(self) -> float:
        return float(self.p_values[self.main])

    @property
    def std_errors(self) -> np.ndarray:
        return np.sqrt(np.maximum(np.diag(self.covariance), 0.0))

    @property
    def p_values(self) -> np.ndarray:
        """Two-sided, for the hypothesis that a row is zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = -np.abs(np.where(self.values == 0, 0.0, self.values / self.std_errors))
        degrees = self.degrees_of_freedom
        return 2 * (special.ndtr(statistic) if degrees is None else special.stdtr(degrees, statistic))

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper end of each row's interval."""
        reach = critical_value(level, self.degrees_of_freedom) * self.std_errors
        return self.values - reach, self.values + reach

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per estimate: `estimate`, `std_error`, `lower`, `upper` and `p_value`."""
        columns = dict(zip(COLUMNS, (self.values, self.std_errors, *self.interval(level)), strict=True))
        return pd.DataFrame(columns | {"p_value": self.p_values}, pd.Index(list(self.names)))

    def plot(self, level: float = 0.95) -> "Figure":
        """Each estimate with its interval."""
        return plots.interval_figure(self.summary(level), f"{self.description}, with {level:.0%} intervals")

    def headline(self, level: float = 0.95) -> list[str]:
        lower, upper = (float(end[self.main]) for end in self.interval(level))
        interval = interval_words(self.estimate, lower, upper, level)
        return [f"{self.description}, {show(self.names[self.main])}: {rounded(self.estimate)}{interval}."]

    def diagnostics(self) -> Diagnostics:
        """What was checked, and then what is assumed."""
        return Diagnostics([*self.findings, *(Finding(f"Assumed: {words}") for words in self.assumptions)])

    def contrast(self, weights: Mapping[Any, float], name: str = "contrast") -> "Estimate":
        """A weighted sum of rows, such as `{"b": 1, "a": -1}`, with a Wald interval from the joint covariance."""
        if not isinstance(weights, Mapping) or not weights:
            raise DataError("contrast takes a weight for each row that it sums, such as {'b': 1, 'a': -1}.")
        vector = np.zeros(len(self.names))
        for label, weight in weights.items():
            vector[position(label, self.names, "row", "contrast")] += weight
        shared: dict[str, Any] = {field.name: getattr(self, field.name) for field in dataclasses.fields(Estimate)}
        shared |= {"names": (name,), "values": vector @ self.values, "covariance": vector @ self.covariance @ vector}
        shared |= {"main": 0, "scores": None}
        return Estimate(**shared)

    def joint_p_value(self, *names: Any) -> float:
        """The Wald test that all the named rows are zero; without names, every row."""
        rows = [position(name, self.names, "row", "joint_p_value") for name in names] or list(range(len(self.names)))
        variances, directions, scale = scaled_eigen(self.covariance[np.ix_(rows, rows)])
        kept = variances > 1e-10
        statistic = float(np.sum((self.values[rows] / scale @ directions[:, kept]) ** 2 / variances[kept]))
        if self.degrees_of_freedom is None:
            return float(special.chdtrc(kept.sum(), statistic))
        return float(special.fdtrc(kept.sum(), self.degrees_of_freedom, statistic / kept.sum()))

    def draws(self, count: int = _DRAWS, seed: int = 0) -> np.ndarray:
        """Draws by row from the normal, or Student's t, that the covariance describes."""
        rng = np.random.default_rng(seed)
        noise = rng.standard_normal((count, len(self.names))) @ root(self.covariance).T
        if self.degrees_of_freedom is not None:
            noise *= np.sqrt(self.degrees_of_freedom / rng.chisquare(self.degrees_of_freedom, (count, 1)))
        return self.values + noise

    @property
    def idata(self) -> Any:
        """Draws from the estimates' sampling distribution, labelled for ArviZ."""
        draws = self.draws().reshape(4, -1, len(self.names))
        posterior = xr.Dataset({"estimate": (("chain", "draw", "term"), draws)}, {"term": coordinate(self.names)})
        return to_arviz({"posterior": posterior})
