"""A fitted model of market shares."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.demand.market import WAS, Market
from structural.demand.markets import Markets
from structural.errors import DataError, listing, require_count, show
from structural.inference.fits import Fit, subsample
from structural.markets.agents import has_nodes
from structural.markets.binding import build_markets
from structural.markets.checks import quality_check, resampled_qualities
from structural.markets.data import MarketData, as_list
from structural.markets.demand import FIRM, ShareDemand
from structural.markets.effects import Effects
from structural.markets.moments import Moments
from structural.markets.specification import Specification
from structural.markets.terms import used_features
from structural.numerics.memory import require_memory
from structural.numerics.precision import in_float64
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import coordinate, on_request
from structural.results.table import Table
from structural.storable import storable
from structural.tables.expressions import columns_of
from structural.tables.frames import as_frame, match, position


@storable
@dataclass(frozen=True, eq=False, repr=False)
class BLPFit(Fit):
    """A fitted `BLP`. It is a `Demand`, and `cf.evaluate` solves it market by market.

    Effects come as a `Table`: a DataFrame of values at the point estimate, whose `summary()` and `plot()` give their
    intervals over `draws` draws. `at=` takes one market's label, a list of them, or other `MarketData`.

    Attributes:
        model: The model that was fitted.
        data: The data it was fitted to, with only the columns that it uses.
        objective: The GMM estimate's `N g'Wg`, with `W = (Z'Z / N)^-1` after one step.
    """

    model: Any
    specification: Specification
    data: MarketData
    point: np.ndarray
    vectors: np.ndarray
    objective: float
    test: tuple[float, int, float]
    strength: pd.DataFrame

    @property
    def title(self) -> str:
        how = (
            f"fitted by {self.method.upper()} to {len(self.data.table):,} shares in {len(self.data.markets):,} markets"
        )
        return f"BLP({self.model.formula!r}), {how}" + f"; objective {self.objective:,.6g}" * (self.method == "gmm")

    def overidentification(self) -> pd.Series:
        """Hansen's test that all the moments hold at once: `statistic`, `degrees_of_freedom` and `p_value`."""
        return pd.Series(self.test, ["statistic", "degrees_of_freedom", "p_value"], name="overidentification")

    def instrument_strength(self) -> pd.DataFrame:
        """The first-stage `f_statistic` of each parameter that needs instruments, and its `conditional_f` given the
        others. Both are robust or clustered as the errors are; below 10 is weak."""
        return self.strength.copy()

    def tables(self, level: float = 0.95) -> dict[str, pd.DataFrame]:
        return {"instrument_strength": self.strength, "overidentification": self.overidentification().to_frame().T}

    def elasticities(self, at: Any = None, *, draws: int = 1000) -> Table:
        """The row's share responds to the column's price. Each cell is a mean over the markets that offer both."""
        return self._effects(at, draws).elasticities()

    def diversion_ratios(self, at: Any = None, *, draws: int = 1000) -> Table:
        """Of the sales that the row's item loses when its price rises, the part that goes to the column's."""
        return self._effects(at, draws).diversion_ratios()

    def own_elasticities(self, *, draws: int = 1000) -> Table:
        """The own-price elasticity of each row of the data."""
        return self._effects(None, draws).own_elasticities(self.data)

    def costs(self, *, draws: int = 1000) -> Table:
        """The marginal cost of each row of the data: that at which its price is optimal for its firm."""
        return self._effects(None, draws).costs(self.data)

    @in_float64
    def residuals(self) -> pd.DataFrame:
        """For each row, the `mean_utility` and the unobserved `quality`; with a cost side, the unobserved `cost`."""
        moments = self.moments()
        utility = moments.invert(self.point[self.specification.searched]).rows[0, 0]
        errors = zip(("quality", "cost"), moments.errors(self.point), strict=False)
        return self.data.by_row({"mean_utility": utility, **dict(errors)})

    def predict(self, data: Any = None, *, draws: int = 200) -> Table:
        """The share of each row of `data`: the fitted table with other prices or features, or with rows left out.

        Each row keeps the unobserved quality of its market and item. For new items, see `cf.Introduce`.
        """
        table = data.table if isinstance(data, MarketData) else self.data.table if data is None else as_frame(data)
        if self.data.item is None:
            raise DataError("Predictions match rows by market and item. Name the items with item= in MarketData.")
        roles: dict[str, Any] = {role: getattr(self.data, role) for role in ("market", "item", "share", "price")}
        new = MarketData(table.assign(**{self.data.share: 0.1 / len(table)}), **roles)
        places = _cells(self.data).get_indexer(_cells(new))
        if (unknown := places < 0).any():
            raise DataError(
                f"The fitted data lack the market and item of {new.locate(unknown)}, so their unobserved quality is "
                "unknown. Add an item with cf.Introduce, or pass markets with shares of their own to cf.evaluate as "
                "at=."
            )
        for name in (*as_list(self.model.absorb), *as_list(self.model.nests)):
            if match(name, table.columns) is not None:
                (old, was), (codes, now) = self.data.labels(name), new.labels(name)
                if (moved := was.astype(str)[old[places]] != now.astype(str)[codes]).any():
                    raise DataError(
                        f"A row keeps its fitted {name!r}, but the table changes it in {new.locate(moved)}."
                    )
        rows, layout = self._markets.rows, self.specification

        def placed(old: np.ndarray, values: Any) -> np.ndarray:
            changed = np.array(old)
            changed[0, places] = values
            return changed

        terms = (*layout.linear, *layout.tastes)
        given = used_features(terms, layout.encoding, new.frame, new.locate)
        features = {name: placed(values, given[name]) for name, values in rows.features.items() if name in given}
        prices = rows.prices if new.price is None else placed(rows.prices, new.numbers(new.price))
        rows = rows.replace(prices=prices, available=placed(~rows.available, True), features=rows.features | features)
        self.demand_for(rows)
        return self._effects(None, draws).shares(new, rows, places)

    @in_float64
    def posterior_predictive(self, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """Look for patterns in the unobserved qualities, beside those in copies of them with random signs."""
        require_count("draws", draws, 2)
        return quality_check(self.moments(), self.point, draws, seed)

    def parameter_draws(self, draws: int, seed: int = 0) -> np.ndarray:
        return subsample(self.point, self.vectors, draws, seed)

    def markets(self, at: Any = None) -> Markets:
        """The fitted markets, some of them by label, or those of other data."""
        if at is None:
            return self._markets
        if isinstance(at, MarketData):
            if at.price != self.data.price:
                raise DataError(f"The fitted data have price={self.data.price!r}, so other data need it too.")
            at = dataclasses.replace(
                at, integration=at.integration or (None if has_nodes(at.agents) else self.data.integration)
            )
            return build_markets(self.model, self.specification, at)[0]
        if isinstance(at, pd.DataFrame) or not (labels := as_list(at)):
            raise DataError("at= takes a market's label, a list of them, or MarketData.")
        return self._markets.only([position(label, self.data.markets, "market", "at=") for label in labels])

    def market(self, data: Any = None) -> Market:
        """One market, by its label, with its agents as the consumer types."""
        markets = self.markets(data)
        if len(markets.labels) > 1:
            raise DataError(
                f"This needs one market, and there are {len(markets.labels):,}. Name one with at=, such as "
                f"{show(markets.labels[0])}."
            )
        return markets.one(0)

    def one_price_market(self, market: Market) -> tuple[Market, list[str]]:
        return market, []

    def demand_for(self, market: Market, evaluations: int = 1) -> ShareDemand:
        if absent := self._markets.rows.features.keys() - {FIRM, *market.features}:
            raise DataError(f"The market lacks the features {listing(sorted(absent))}. Start from fit.market(label).")
        for name in sorted({column for term in self.specification.absorbed for column in columns_of(term.expression)}):
            if isinstance(now := market.features.get(name), np.ndarray) and (now != market.features[WAS + name]).any():
                raise DataError(
                    f"The mean taste for {self.specification.encoding.source(name)!r} is hidden in the fixed effects, "
                    "so the effect of changing it is unknown. Fit a model that has it in the formula, with coarser "
                    "absorb=."
                )
        return ShareDemand(self.specification)

    @in_float64
    def quantities(self, parameters: Any, market: Market) -> Any:
        """Each agent's choice probabilities in `market(label)`, changed or not, for one of `parameter_draws`."""
        return self.demand_for(market).quantities(parameters, market)

    def moments(self) -> Moments:
        return Moments(self.model, self.specification, self.data)

    @cached_property
    def _markets(self) -> Markets:
        return build_markets(self.model, self.specification, self.data)[0]

    def _effects(self, at: Any, draws: int) -> Effects:
        require_count("draws", draws, 2)
        point, demand = self.parameter_draws(0), ShareDemand(self.specification)
        return Effects(demand, self.markets(at), point, lambda: self.parameter_draws(draws), self.settings.progress)

    def _data_groups(self) -> dict[str, xr.Dataset]:
        observed, back = self.data.by_row({"share": self.data.shares}), np.argsort(self.data.order)
        labels, shape = {"row": coordinate(observed.index)}, (*self.vectors.shape[:2], back.size)

        def qualities(draws: int) -> np.ndarray:
            require_memory(3.0 * draws * back.size, "Copies of the unobserved qualities", "Fit with fewer draws.")
            return np.array(list(resampled_qualities(self.moments(), self.point, draws, self.settings.seed)))[:, back]

        copies = on_request(("chain", "draw", "row"), shape, float, lambda: qualities(shape[0] * shape[1])[1:])
        own = on_request(("row",), back.shape, float, lambda: qualities(0))
        return {
            "posterior_predictive": xr.Dataset({"quality": copies}, labels),
            "observed_data": xr.Dataset({"share": ("row", observed["share"].to_numpy()), "quality": own}, labels),
        }


def _cells(data: MarketData) -> pd.MultiIndex:
    return pd.MultiIndex((data.markets.astype(str), data.items.astype(str)), (data.market_of_row, data.item_of_row))
