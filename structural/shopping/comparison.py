"""Models side by side on held-out trips, and the choice among them by how they predict price changes."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from structural.errors import DataError, StructuralWarning, listing, require_one_of, suggestion
from structural.numerics.threads import progress_bar
from structural.results import plots
from structural.results.result import Finding, Result
from structural.shopping import events
from structural.shopping.data import ShoppingData, require_shopping_data
from structural.shopping.design import Catalogue
from structural.shopping.forecasts import Forecaster
from structural.shopping.habits import PastShares
from structural.shopping.models import NestedFactorization
from structural.shopping.poisson import PoissonFactorization
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Held-out log-likelihoods of several models; higher is better.

    Attributes:
        scores: By model, event, group of items and measure.
        gap_errors: By those rows, and with a column for each model: the paired error of the difference from it.
        overall: Each model's `score` on the held-out trips.
        fits: By name.
        on, measure: What `table`, `plot` and `best` go by.
    """

    scores: pd.DataFrame
    gap_errors: pd.DataFrame
    overall: pd.DataFrame
    fits: dict[str, Any]
    on: str
    measure: str
    findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return f"Mean held-out log-likelihood in {self.on.replace('_', '-')} periods"

    @property
    def best_name(self) -> str:
        return str(self.scores.xs((self.on, "all", self.measure), level=(1, 2, 3))["estimate"].idxmax())

    @property
    def best(self) -> Any:
        """The fit that scores highest."""
        return self.fits[self.best_name]

    def summary(self, level: float = 0.95, *, on: str | None = None, against: str | None = None) -> pd.DataFrame:
        """A row per model, group of items and measure, for one kind of event.

        `gap` is the score less that of the model named `against`, by default the best. Its error is paired, so judge
        differences by `gap_lower` and `gap_upper`: the scores' own intervals overlap even where a gap is certain.
        """
        require_one_of("on", on := on or self.on, events.EVENTS)
        require_one_of("against", against := self.best_name if against is None else against, tuple(self.fits))
        scores = self.scores.xs(on, level="event").drop(columns="item_periods")
        gap = scores["estimate"] - np.tile(scores["estimate"].loc[against], len(self.fits))
        gaps = pd.DataFrame({"estimate": gap, "std_error": self.gap_errors.xs(on, level="event")[against]})
        gaps = events.with_intervals(gaps, level).add_prefix("gap_").rename(columns={"gap_estimate": "gap"})
        return pd.concat([events.with_intervals(scores, level), gaps], axis=1)

    def table(self, on: str | None = None) -> pd.DataFrame:
        """A row per model: aggregate and individual scores for popular and less common items, then the overall ones."""
        estimates = self.summary(on=on)["estimate"].drop("all", level="items")
        wide = pd.DataFrame({name: estimates.loc[name] for name in self.fits}).T.rename_axis("model")
        return wide.join(pd.concat({"overall": self.overall}, axis=1, names=wide.columns.names))

    def plot(self, level: float = 0.95) -> "Figure":
        """Each model's shortfall from the best. The intervals are paired."""
        figure, axes = plots.new_figure(2, 1.0 + 0.3 * len(self.fits), width=4.6)
        for panel, measure in zip(axes, events.MEASURES, strict=True):
            rows = self.summary(level).xs(("all", measure), level=("items", "measure"))
            title = f"{measure.capitalize()}, less the best model's"
            plots.interval_panel(panel, list(rows.index), rows["gap"], rows["gap_lower"], rows["gap_upper"], title)
        axes[1].set_yticklabels([])
        figure.suptitle(self.title, fontsize=11)
        return figure

    def headline(self, level: float = 0.95) -> list[str]:
        rows = self.summary(level).xs(("all", self.measure), level=("items", "measure")).drop(self.best_name)
        best = f"{self.best_name} has the best {self.measure} score in {self.on.replace('_', '-')} periods"
        if rows.empty:
            return [f"{best}."]
        second = rows.loc[rows["gap"].idxmax()]
        lead = (
            f"{best}, {abs(second['gap']):.2g} above that of {second.name} "
            f"({100 * level:g}% interval {-second['gap_upper']:.2g} to {-second['gap_lower']:.2g})."
        )
        close = rows.index[~(rows["gap_upper"] < 0)]
        return [lead] + [f"These trips do not tell it from {listing(close)}."] * bool(len(close))

    def __repr__(self) -> str:
        return "\n".join(
            [
                self.title,
                self.table().round(4).to_string(),
                *self.headline(),
                *(f"PROBLEM: {p}" for p in self.diagnostics().problems),
            ]
        )

    def _repr_html_(self) -> str:
        return str(self.table().round(4).to_html(border=0))


def compare(
    train: ShoppingData,
    held_out: ShoppingData,
    models: Mapping[str, Any] | None = None,
    *,
    controls: Sequence[str] = (),
    demographics: Sequence[str] = (),
    on: str = "cross_price",
    measure: str = "individual",
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Fit several models to `train` and score them on `held_out`.

    Args:
        train, held_out: Different trips.
        models: Models or fits by name. By default: the nested factorization; Poisson factorization; logit, nested
            and mixed logit with demographics or with Poisson factorization's rates as controls; and past shares.
        controls, demographics: For the default models.
        on: The periods that count: `"own_price"`, `"cross_price"`, `"out_of_stock"` or `"all"`.
        measure: Whether `best` goes by the `"individual"` or the `"aggregate"` score.
        seed, progress: As in every `fit`.
    """
    require_one_of("on", on, events.EVENTS)
    require_one_of("measure", measure, events.MEASURES)
    panel = Catalogue.of(require_shopping_data(train, "compare()").panel).aligned(
        require_shopping_data(held_out, "compare()").panel
    )
    if not events.event_masks(panel)[events.EVENTS.index(on)].any():
        raise DataError(f"The held-out trips have no {on} event. Choose another on=, such as 'all'.")
    if models is not None and (not isinstance(models, Mapping) or not models or controls or demographics):
        raise DataError("models= maps names to models or fits, which bring their own controls and demographics.")
    fits, scores, overall, problems = {}, {}, {}, list(overlap_findings(train, held_out))
    with warnings.catch_warnings(), progress_bar("Models", None, progress) as bar:
        warnings.simplefilter("ignore", StructuralWarning)
        for name, model in (models or _standard_models(train, controls, demographics, seed)).items():
            fits[name] = fit = model if isinstance(model, Forecaster) else model.fit(train, seed=seed, progress=False)
            forecast = fit.forecast(held_out, seed=seed)
            scores[name] = events.event_scores(forecast, events.popular_items(train.panel, forecast.panel.items))
            overall[name] = fit.score(held_out, seed=seed)
            # A ready fit may have seen other trips than those of `train`.
            found = (*getattr(fit, "findings", ()), *(overlap_findings(fit.data, held_out) if fit is model else ()))
            problems += [finding for finding in found if finding.problem and finding not in problems]
            bar.update()
    table = pd.concat({name: events.score_table(own) for name, own in scores.items()}, names=["model"])
    errors = {
        name: [score.gap_error(other[row]) for own in scores.values() for row, score in own.items()]
        for name, other in scores.items()
    }
    result = Comparison(
        table, pd.DataFrame(errors, table.index), pd.DataFrame(overall).T, fits, on, measure, tuple(problems)
    )
    result.warn_of_problems()
    return result


def tune(
    model: Any,
    train: ShoppingData,
    validation: ShoppingData,
    grid: Mapping[str, Sequence[Any]],
    *,
    on: str = "own_price",
    **options: Any,
) -> Comparison:
    """`compare` of the model under every combination of the options in `grid`. The chosen fit is `.best`.

    Overall fit mostly rewards predicting habits, so by default the choice goes by the periods when prices moved.
    """
    known = [field.name for field in dataclasses.fields(model)]
    for name, values in grid.items():
        if name not in known:
            raise DataError(f"grid= names {name!r}, which is no option of the model. {suggestion(name, known)}")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise DataError(f"grid= needs a list of values for {name!r}, not {values!r}.")
    settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    models = {", ".join(f"{k}={v}" for k, v in each.items()): dataclasses.replace(model, **each) for each in settings}
    return compare(train, validation, models, on=on, **options)


def overlap_findings(train: ShoppingData, held_out: ShoppingData) -> list[Finding]:
    """Trip labels may restart in another table, so a trip counts as seen only with the same user and period."""
    keys = [
        pd.util.hash_pandas_object(data.trips[["trip", "user", "period"]], index=False) for data in (train, held_out)
    ]
    if not (shared := int(keys[1].isin(keys[0]).sum())):
        return []
    return [
        Finding(
            f"{shared:,} of the {len(keys[1]):,} held-out trips were also fitted, which flatters the results.",
            problem=True,
        )
    ]


def _standard_models(
    train: ShoppingData, controls: Sequence[str], demographics: Sequence[str], seed: int
) -> dict[str, Any]:
    full = NestedFactorization(controls=controls, demographics=demographics)
    plain = NestedFactorization(0, 0, category_factors=0, controls=controls, residual=False, random_price=False)
    poisson = PoissonFactorization().fit(train, seed=seed, progress=False)
    models = {"Nested factorization": full, "Poisson factorization (HPF)": poisson}
    kinds = {
        "Logit": {"nested": False},
        "Nested logit": {},
        "Mixed logit, random price": {"nested": False, "random_price": True},
    }
    extras = {
        " + demographics" if demographics else "": {"demographics": demographics},
        " + HPF": {"affinity": poisson},
    }
    for (kind, options), (extra, more) in itertools.product(kinds.items(), extras.items()):
        models[kind + extra] = dataclasses.replace(plain, **options, **more)  # type: ignore[arg-type]
    mixed = dataclasses.replace(plain, nested=False, random_price=True, residual=True)
    return models | {"Mixed logit, random price and intercepts": mixed, "Past-purchase shares": PastShares()}
