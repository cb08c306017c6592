"""A fitted position auction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from structural.auctions.position import counterfactuals
from structural.auctions.position.evidence import Evidence
from structural.auctions.position.market import Game, Market, Traffic
from structural.auctions.scenarios import require_number
from structural.errors import require_count
from structural.inference.fits import Fit, subsample
from structural.numerics.precision import in_float64
from structural.numerics.threads import map_threads, progress_bar
from structural.results import plots
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import coordinate, on_request
from structural.results.intervals import tails
from structural.results.outcome import Outcome
from structural.results.table import Table
from structural.storable import storable
from structural.tables.frames import position

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VALUE_DRAWS = 400


@storable
@dataclass(frozen=True, eq=False, repr=False)
class PositionFit(Fit):
    """A fitted `PositionAuction`.

    The summary's rows are each `position`'s clicks relative to the first; `score_signal`, the elasticity of clicks in
    the score; `query_sd`, of the log score shock that a query shares; and by advertiser its `clickability` in the first
    position, its median `score`, the `score_sd` of its own log shock, and its rate of `entry`.

    Attributes:
        model: The model that was fitted.
        advertisers: Their labels.
        bids: Their standing bids.
    """

    model: Any
    advertisers: tuple[Any, ...]
    bids: np.ndarray
    evidence: Evidence
    entrants: np.ndarray
    simulations: int
    bounds: np.ndarray

    @property
    def title(self) -> str:
        size = f"{self.evidence.queries:,} queries with {len(self.advertisers)} advertisers"
        return f"Position auction ({self.model.format}), fitted by {self.method.upper()} to {size}"

    @property
    def identified(self) -> np.ndarray:
        """By advertiser: whether its value is a point, not a range."""
        return np.isnan(self.bounds[:, 0])

    def valuations(self, level: float = 0.95) -> pd.DataFrame:
        """A row per advertiser: its `bid`, and its value per click as `estimate`, `lower`, `upper` and `identified`.

        Where a value is not identified, `estimate` is NaN, and `lower` and `upper` are bounds, widened by
        their own sampling error.
        """
        lower, middle, upper = np.quantile(self._value_draws, (tails(level)[0], 0.5, tails(level)[1]), axis=0)
        bounds = self.widened_bounds(level)
        columns = {"bid": self.bids, "estimate": np.where(self.identified, middle, np.nan)}
        columns |= {"lower": np.where(self.identified, lower, bounds[:, 0])}
        columns |= {"upper": np.where(self.identified, upper, bounds[:, 1]), "identified": self.identified}
        return pd.DataFrame(columns, pd.Index(self.advertisers, name="advertiser"))

    def widened_bounds(self, level: float = 0.95) -> np.ndarray:
        """By advertiser: the bounds on its value with their sampling error, or NaN if it is identified."""
        return np.maximum(self.bounds[:, :2] + ndtri(tails(level)) * self.bounds[:, 2:], self.bids[:, None])

    @in_float64
    def click_curve(self, advertiser: Any, bids: Sequence[float] | None = None, *, draws: int = 100) -> Table:
        """One advertiser's expected `clicks` and `spend` per query at other bids, while its rivals keep theirs."""
        own = position(advertiser, self.advertisers, "advertiser", "click_curve")
        require_count("draws", draws, 2)
        tried = self.bids[own] * np.geomspace(0.25, 4, 13) if bids is None else np.atleast_1d(bids)
        for bid in tried:
            require_number("Each of bids=", bid, positive=True)

        def curve(row: int) -> np.ndarray:
            found = self.game(row).curves(np.log(self.bids), np.tile(np.log(tried), (self.bids.size, 1)))
            return np.column_stack([part[own] for part in found])

        frame = pd.DataFrame(curve(0), pd.Index(tried, name="bid"), pd.Index(["clicks", "spend"], name="quantity"))
        return Table.of("per_query", frame, lambda: np.stack(self.map_draws(curve, self.draw_rows(draws, 0), "Curves")))

    @in_float64
    def solve_scenarios(
        self,
        scenarios: Sequence[Any],
        *,
        draws: int | None = None,
        seed: int = 0,
        progress: bool = True,
        values: Mapping[Any, float] | None = None,
    ) -> Outcome:
        """What `counterfactual.evaluate` calls.

        Args:
            scenarios: Applied in order.
            draws: 200 unless given. 0 uses the point estimate alone.
            seed: Decides which draws.
            progress: Whether long work shows a progress bar.
            values: Values per click for advertisers whose own are only bounded. Left out, the draws range
                from one bound to the other.
        """
        return counterfactuals.solve_scenarios(self, scenarios, 200 if draws is None else draws, seed, progress, values)

    def plot(self, level: float = 0.95) -> "Figure":
        """Each advertiser's bid against its value, and the position effects."""
        figure, (strategy, effects) = plots.new_figure(2, 3.6, width=4.2)
        table, known = self.valuations(level), self.identified
        edge = 1.15 * np.nanmax(table[["lower", "estimate"]].to_numpy())
        strategy.axline((0, 0), slope=1, color=plots.GREY, linewidth=0.8)
        strategy.hlines(self.bids[known], table["lower"][known], table["upper"][known], color=plots.INK, linewidth=2)
        strategy.plot(table["estimate"], self.bids, "o", color=plots.INK, markersize=4)
        if not known.all():
            bounds = np.minimum(table[["lower", "upper"]].to_numpy()[~known], edge).T
            strategy.hlines(self.bids[~known], *bounds, color=plots.ACCENT, linestyle=":", label="Bounds only")
            strategy.legend(frameon=False, fontsize=8)
        # Advertisers often lie close together, so their names stand in a column, in the order of their bids.
        leader = {"arrowstyle": "-", "color": plots.GREY, "linewidth": 0.4, "relpos": (0, 0.5)}
        for rank, (label, row) in enumerate(table.sort_values("bid").iterrows() if len(table) <= 12 else (), 1):
            point = (row["estimate"] if row["identified"] else row["lower"], row["bid"])
            place = (1.02, rank / (len(table) + 1))
            strategy.annotate(plots.text(label), point, place, textcoords="axes fraction", arrowprops=leader, size=7)
        strategy.set(xlabel="Value per click", ylabel="Bid", xlim=(0, edge))
        strategy.set_title(f"Bid against value, with {level:.0%} intervals", loc="left", fontsize=10)
        slots = self.evidence.shown.shape[1]
        rows = np.vstack(
            [np.ones(3), self.estimates.summary(level)[["estimate", "lower", "upper"]].to_numpy()[: slots - 1]]
        )
        middle, lower, upper = rows.T
        plots.interval_panel(
            effects, range(1, slots + 1), middle, lower, upper, "Clicks by position, relative to the first"
        )
        return figure

    @in_float64
    def posterior_predictive(self, draws: int = 200, seed: int = 0) -> PredictiveCheck:
        """Compare each advertiser's clicks with those that it gets in simulated auctions."""
        require_count("draws", draws, 2)
        rates = self.map_draws(
            lambda row: self.game(row).outcomes(np.log(self.bids))[0], self.draw_rows(draws, seed), "Auctions"
        )
        simulated = np.random.default_rng(seed).poisson(self.evidence.queries * np.stack(rates)).astype(float)
        names = tuple(f"clicks of {name}" for name in self.advertisers)
        return PredictiveCheck("posterior", names, self.evidence.clicks.sum(axis=(1, 2)), simulated)

    def parameter_draws(self, draws: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Each of the summary's variables in that many draws. `draws=0` gives the point estimate as one draw."""
        return self.estimates.split(subsample(self.estimates.estimate, self.estimates.draws, draws, seed))

    def draw_rows(self, draws: int, seed: int) -> np.ndarray:
        """Draws are numbered from 1, and 0 is the point estimate."""
        return subsample(np.zeros(1, int), 1 + np.arange(self.settings.chains * self.settings.kept), draws, seed)[:, 0]

    def market(self, row: int) -> Market:
        drawn = self.estimates.split(
            self.estimates.draws[divmod(row - 1, self.settings.kept)] if row else self.estimates.estimate
        )
        spread, query_spread, signal = drawn["score_sd"], float(drawn["query_sd"]), float(drawn["score_signal"])
        return Market(
            effects=np.append(1.0, drawn.get("position", [])),
            clickability=drawn["clickability"],
            score=np.log(drawn["score"]),
            spread=spread,
            tilt=signal * spread,
            query_spread=query_spread,
            query_tilt=signal * query_spread,
            entry=drawn["entry"],
            format=self.model.format,
            reserve=self.model.reserve,
            rank_reserve=self.model.rank_reserve,
        )

    def game(self, row: int) -> Game:
        """A draw's market with its own simulated queries, which are the same at every call."""
        market = self.market(row)
        return Game(market, self.traffic.queries(market, np.random.default_rng([self.settings.seed, row])))

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.entrants, len(self.advertisers), self.simulations, self.settings.seed)

    def implied_values(self, game: Game) -> np.ndarray:
        """From the first-order conditions, which mean nothing for a value that is not `identified`."""
        return self.bids * np.exp(game.margins(np.log(self.bids))[0])

    @in_float64
    def map_draws(
        self, function: Callable[[int], Any], rows: np.ndarray, what: str, progress: bool | None = None
    ) -> list[Any]:
        # The first runs alone, so that threads do not each compile the same programs.
        first = function(int(rows[0]))
        with progress_bar(what, rows.size - 1, self.settings.progress if progress is None else progress) as bar:
            return [first, *map_threads(function, rows[1:].tolist(), bar)]

    @cached_property
    def _value_rows(self) -> np.ndarray:
        kept, chains = self.settings.kept, self.settings.chains
        return 1 + np.arange(chains * kept).reshape(chains, kept)[:, :: -(-chains * kept // _VALUE_DRAWS)]

    @cached_property
    def _value_draws(self) -> np.ndarray:
        return np.stack(
            self.map_draws(lambda row: self.implied_values(self.game(row)), self._value_rows.ravel(), "Values")
        )

    def _data_groups(self) -> dict[str, xr.Dataset]:
        rows, labels = self._value_rows, {"advertiser": coordinate(self.advertisers)}
        shape = (*rows.shape, self.bids.size)
        values = on_request(
            ("chain", "draw", "advertiser"), shape, float, lambda: np.where(self.identified, self._value_draws, np.nan)
        )
        seen = {"bid": self.bids, "entered": self.evidence.entered, "clicks": self.evidence.clicks.sum(axis=(1, 2))}
        return {
            "predictions": xr.Dataset({"value": values}, labels | {"draw": rows[0] - 1}),
            "observed_data": xr.Dataset({name: ("advertiser", part) for name, part in seen.items()}, labels),
        }
