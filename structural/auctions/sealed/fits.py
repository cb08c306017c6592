"""A fitted first-price auction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.auctions.sealed import counterfactuals, exhibits
from structural.auctions.sealed.data import BidData
from structural.auctions.sealed.ranks import RANKS, rank_at
from structural.auctions.sealed.reserves import ReserveCurve
from structural.auctions.sealed.sample import Sample
from structural.errors import require_count
from structural.inference.fits import Fit, subsample
from structural.numerics.interpolation import interpolate_rows
from structural.numerics.memory import require_memory
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import on_request
from structural.results.intervals import tails
from structural.results.outcome import Outcome
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@storable
@dataclass(frozen=True, eq=False, repr=False)
class FirstPriceFit(Fit):
    """A fitted `FirstPrice`.

    The summary's rows are quantiles of `value` (or `cost`) and of the `margin` between value and bid, in money and
    averaged over auctions; the share `kept_away` by a binding reserve; and each covariate's `effect`.

    Attributes:
        model: The model that was fitted.
        data: The bids.
    """

    model: Any
    data: BidData
    estimator: str
    sample: Sample
    # By draw, cell and rank, with the point estimate first. They hold every `thinning`-th draw of each chain.
    bids: np.ndarray
    values: np.ndarray
    excluded: np.ndarray
    thinning: int

    @property
    def method(self) -> str:
        """`"mcmc"`, `"svi"` or `"gpv"`."""
        return self.estimator

    @property
    def title(self) -> str:
        size = f"{(self.sample.cell >= 0).sum():,} bids in {(self.sample.market >= 0).sum():,} auctions"
        kind = "procurement (lowest bid wins)" if self.model.procurement else "auction (highest bid wins)"
        return f"First-price {kind}, fitted by {self.method.upper()} to {size}"

    def valuations(self, level: float = 0.95) -> pd.DataFrame:
        """The value behind each bid, or in procurement the cost: `estimate`, `lower` and `upper`.

        Rows are in the order of the data. A bid that was left out, such as an outlier, has NaN.
        """
        sample, auction, probabilities = self.sample, self.data.auctions[0], tails(level)
        margins = np.full((3, auction.size), np.nan)
        for cell, rows in enumerate(self.cell_rows):
            own = sample.standard[rows]
            # Sorting is many times quicker than the partitions that `np.quantile` makes of unsorted numbers.
            places = rank_at(np.linspace(0, 1, 161)) * (own.size - 1)
            nodes = np.unique(np.interp(places, np.arange(own.size), np.sort(own)))
            draws = interpolate_rows(nodes, self.bids[:, cell], self.values[:, cell] - self.bids[:, cell])
            lower, middle, upper = np.quantile(np.sort(draws[1:].T), (probabilities[0], 0.5, probabilities[1]), axis=1)
            middle = draws[0] if self.method == "gpv" else middle
            for margin, curve in zip(
                margins, (middle, np.minimum(lower, middle), np.maximum(upper, middle)), strict=True
            ):
                margin[rows] = np.interp(own, nodes, np.maximum(curve, 0.0))
        money = self.data.bids + sample.sign * sample.scale[auction] * self.margin_factors * margins
        return pd.DataFrame(
            money[[0, 1, 2] if sample.sign > 0 else [0, 2, 1]].T, self.data.table.index, ["estimate", "lower", "upper"]
        )

    def typical_bids(self) -> pd.Series:
        """Each auction's typical bid given its covariates, which `Reserve(times="typical_bid")` multiplies."""
        return pd.Series(self.sample.typical_bid, self.data.auctions[1].rename(self.data.auction), name="typical_bid")

    def reserve_curve(
        self,
        *scenarios: Any,
        reserves: Sequence[float] | None = None,
        times: str | None = None,
        outside_value: float | str | None = None,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> ReserveCurve:
        """Revenue at each reserve, once bidders have responded. Its `best()` gives the best reserve.

        Args:
            *scenarios: Other changes to the rules, under which every reserve is tried.
            reserves: The prices to try. Left out, they cover the values, as multiples of the observed reserve if that
                varies, or else of the typical bid if there are covariates and no reserve.
            times: As in `Reserve`.
            outside_value: As in `solve_scenarios`. Procurement needs it.
            draws: As in `solve_scenarios`.
            seed: Decides which draws.
            progress: Whether long work shows a progress bar.
        """
        return counterfactuals.reserve_curve(self, scenarios, reserves, times, outside_value, draws, seed, progress)

    def solve_scenarios(
        self,
        scenarios: Sequence[Any],
        *,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = True,
        outside_value: float | str | None = None,
    ) -> Outcome:
        """What `counterfactual.evaluate` calls.

        Args:
            scenarios: Applied in order.
            draws: 1,000 unless given, or 200 if an asymmetric equilibrium must be solved. 0 uses the point estimate.
            seed: Decides which draws.
            progress: Whether long work shows a progress bar.
            outside_value: What an unsold item is worth to the seller, or what going without costs the buyer: a number
                or a column. Welfare is net of it, and procurement has no welfare without it.
        """
        return counterfactuals.solve_scenarios(self, scenarios, draws, seed, progress, outside_value)

    def plot(self, level: float = 0.95) -> "Figure":
        """The bid against the value, for the commonest numbers of bidders, and the quantiles of both."""
        return exhibits.bid_figure(self, level)

    def posterior_predictive(self, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """Compare the bids, the winning bids and the gaps to the runners-up with those of simulated auctions."""
        require_count("draws", draws, 2)
        return exhibits.check_bids(self, self.draw_rows(draws, seed), seed)

    def parameter_draws(self, draws: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Standardised `bids` and `values` by draw, cell and rank, and those `ranks`."""
        rows = self.draw_rows(draws, seed)
        return {"bids": self.bids[rows], "values": self.values[rows], "ranks": np.tile(RANKS, (rows.size, 1))}

    def draw_rows(self, draws: int, seed: int) -> np.ndarray:
        return subsample(np.zeros(1, int), np.arange(1, len(self.values)), draws, seed)[:, 0]

    @cached_property
    def cell_rows(self) -> list[np.ndarray]:
        order = np.argsort(self.sample.cell.astype(np.int16), kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.sample.cell + 1))[:-1])[1:]

    @cached_property
    def margin_factors(self) -> np.ndarray:
        """By row. A margin goes as the bid's rank plus the odds of a rival's absence, which vary within a stratum."""
        sample, factors = self.sample, np.ones(self.sample.cell.size)
        for cell, rows in enumerate(self.cell_rows) if (sample.absence != 1).any() else ():
            excluded = self.excluded[0][tuple(sample.cells[cell])]
            odds, ranks = excluded / (1 - excluded), np.interp(sample.standard[rows], self.bids[0, cell], RANKS)
            factors[rows] = (ranks + odds * sample.absence[self.data.auctions[0][rows]]) / (ranks + odds)
        return factors

    def _data_groups(self) -> dict[str, xr.Dataset]:
        used, rows = np.flatnonzero(self.sample.cell >= 0), np.arange(1, len(self.values))
        draws = np.arange(0, self.settings.kept, self.thinning)

        def group(name: str, compute: Any) -> xr.Dataset:
            def values() -> np.ndarray:
                require_memory(3 * rows.size * used.size, "A number for every draw and bid", "Fit with fewer draws.")
                return compute()[:, used]

            shape = (self.settings.chains, draws.size, used.size)
            return xr.Dataset(
                {name: on_request(("chain", "draw", "row"), shape, float, values)}, {"draw": draws, "row": used}
            )

        rng = np.random.default_rng(self.settings.seed)
        return {
            "log_likelihood": group("bid", lambda: exhibits.log_densities(self)),
            "posterior_predictive": group(
                "bid", lambda: np.stack([exhibits.simulated_bids(self, row, rng) for row in rows])
            ),
            "predictions": group("value", lambda: exhibits.value_draws(self)),
            "observed_data": xr.Dataset({"bid": ("row", self.data.bids[used])}, {"row": used}),
        }
