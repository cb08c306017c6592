"""A fitted nested factorization."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import block_diag

from structural.demand.market import Market
from structural.inference.fits import Fit
from structural.numerics.memory import require_memory
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import on_request
from structural.results.table import Table
from structural.shopping import reports, responses
from structural.shopping.data import ShoppingData, require_draws
from structural.shopping.demand import CategoryDemand, DemandParameters, ShoppingDemand
from structural.shopping.design import Design, Inputs
from structural.shopping.forecasts import FLOOR, TRIP_DRAWS, Forecast, Forecaster, category_positions, thinned
from structural.shopping.posterior import Posterior, Sampler
from structural.shopping.structure import Structure
from structural.shopping.tastes import Affinity, Aisle, Moments
from structural.storable import storable

_OCCASIONS = 2**15


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ShoppingFit(Fit, Forecaster):
    """A fitted `NestedFactorization`.

    Its summary has `sensitivity[category]`, the typical fall in utility per unit of log price; each control's mean
    coefficient; and `lambda[category]`. Effects come as a `Table` of posterior means, whose `summary()` has intervals.

    Attributes:
        model: The model that was fitted.
        data: The data it was fitted to.
        traces: After SVI, each stage's evidence lower bound, learning rate and seconds by epoch.
    """

    model: Any
    structure: Structure
    design: Design
    affinity: Affinity | None
    data: ShoppingData
    posterior: Posterior
    traces: dict[str, pd.DataFrame]
    guides: dict[str, Any]

    @property
    def title(self) -> str:
        return f"Nested factorization, fitted by {self.method.upper()} to {repr(self.data).partition(': ')[2]}"

    def prior_scales(self) -> pd.Series:
        """The learned standard deviation of each table; of factors, the root of their summed variances."""
        scales = {name: np.sqrt((scale**2).sum(axis=2)).mean() for name, scale in self.posterior.scales.items()}
        return pd.Series(scales, name="sd", dtype=float).rename_axis("table")

    def elasticities(
        self, category: Any = None, *, at: ShoppingData | None = None, draws: int = 200, seed: int = 0
    ) -> Table:
        """Price elasticities of total purchases: the row's item responds to the column's price.

        They include those who stop buying in the category, and are zero between categories.

        Args:
            category: One category or a list; by default all.
            at: The trips to sum over; by default the fitted ones.
            draws, seed: For the intervals.
        """
        labels, matrices = self._elasticity_blocks(category, at, draws, seed)

        def matrix(count: int) -> np.ndarray:
            what = f"{count:,} draws of the elasticities among {len(labels):,} items"
            require_memory(3.0 * count * len(labels) ** 2, what, "Name a category=, or call own_elasticities().")
            return np.stack([block_diag(*blocks) for blocks in zip(*matrices(count), strict=True)])

        require_memory(3.0 * len(labels) ** 2, f"The elasticities among {len(labels):,} items", "Name a category=.")
        mean = block_diag(*(block.mean(axis=0) for block in matrices(TRIP_DRAWS)))
        return Table.of(
            "elasticity", pd.DataFrame(mean, labels.rename("share"), labels.rename("price")), partial(matrix, draws)
        )

    def own_elasticities(
        self, category: Any = None, *, at: ShoppingData | None = None, draws: int = 200, seed: int = 0
    ) -> Table:
        """The diagonal of `elasticities`, as one column."""
        labels, matrices = self._elasticity_blocks(category, at, draws, seed)

        def diagonal(count: int) -> np.ndarray:
            return np.concatenate([np.diagonal(block, axis1=1, axis2=2) for block in matrices(count)], axis=1)[
                ..., None
            ]

        return Table.of(
            "elasticity",
            pd.DataFrame(diagonal(TRIP_DRAWS).mean(axis=0), labels, ["estimate"]),
            partial(diagonal, draws),
        )

    def user_elasticities(
        self, category: Any = None, *, at: ShoppingData | None = None, draws: int = 200, seed: int = 0
    ) -> Table:
        """Each user's elasticity of each item in its own price, over their own trips: users x items."""
        require_draws(draws, seed)
        inputs = self.inputs(at)
        panel, wanted = inputs.panel, category_positions(inputs.panel.categories, category)
        labels, occasions = panel.items[np.isin(panel.category_of_item, wanted)], np.arange(len(panel.occasion_user))

        def values(count: int, by_draw: bool = True) -> np.ndarray:
            what = f"The elasticities of {len(panel.users):,} users x {len(labels):,} items"
            require_memory(2.0 * max(1, count * by_draw) * len(panel.users) * len(labels), what, "Name a category=.")
            aisles = (self.aisle(self.sampler(count, seed), inputs, at) for at in wanted)
            return np.concatenate(
                [responses.user_elasticities(aisle, occasions, by_draw=by_draw) for aisle in aisles], axis=2
            )

        frame = pd.DataFrame(values(TRIP_DRAWS, by_draw=False)[0].astype(float), panel.users, labels)
        return Table.of("elasticity", frame, partial(values, draws))

    def for_users(self, data: ShoppingData, **options: Any) -> "ShoppingFit":
        """The fit of the users in `data`, from their trips there alone. Everything about items stays as it is.

        Use it for new users who have a history. `options` are those of `Settings`.
        """
        return self.model.refit_users(self, data, options)

    def posterior_predictive(self, draws: int = 100, seed: int = 0) -> PredictiveCheck:
        """Compare how much was bought, and at what prices, with trips simulated from the fit."""
        require_draws(draws, seed)
        inputs, sampler = self.inputs(None), self.sampler(draws, seed)
        return reports.predictive_check(
            inputs, [self.aisle(sampler, inputs, at) for at in range(len(inputs.panel.categories))], seed
        )

    def forecast(self, data: ShoppingData, prices: np.ndarray | None = None, seed: int = 0) -> Forecast:
        inputs = self.design.inputs(data, prices)

        def probabilities(category: int, occasions: np.ndarray, draws: int) -> np.ndarray:
            aisle = self.aisle(self.sampler(draws, seed), inputs, category)
            return np.concatenate(
                aisle.sweep(lambda moments: moments.probabilities().mean(axis=0), occasions), axis=1, dtype=float
            )

        return Forecast(inputs.panel, probabilities)

    def within(self, category: Any = None, data: ShoppingData | None = None) -> CategoryDemand:
        """The demand for some categories on the trips of `data`. `counterfactual` narrows a fit this way by itself."""
        inputs = self.inputs(data)
        return CategoryDemand(self, inputs, tuple(category_positions(inputs.panel.categories, category)))

    def parameter_draws(self, draws: int, seed: int = 0) -> DemandParameters:
        return self.within().parameter_draws(draws, seed)

    def market(self, data: ShoppingData | None = None) -> Market:
        """Every item, with users in periods as the consumer types."""
        return self.within().market(data)

    def one_price_market(self, market: Market) -> tuple[Market, list[str]]:
        return self.within().one_price_market(market)

    def demand_for(self, market: Market, evaluations: int = 1) -> ShoppingDemand:
        return self.within().demand_for(market)

    def inputs(self, data: ShoppingData | None) -> Inputs:
        return self._own_inputs if data is None else self.design.inputs(data)

    def sampler(self, draws: int, seed: int, skip: int = 0) -> Sampler:
        require_draws(max(draws, 2), seed)
        return Sampler(self.posterior, draws, seed, skip)

    def aisle(self, sampler: Sampler, inputs: Inputs, category: int) -> Aisle:
        return Aisle(sampler, self.structure, self.design, self.affinity, inputs, category)

    @cached_property
    def _own_inputs(self) -> Inputs:
        return self.design.inputs(self.data)

    def _elasticity_blocks(
        self, category: Any, data: ShoppingData | None, draws: int, seed: int
    ) -> tuple[pd.Index, Any]:
        require_draws(draws, seed)
        inputs = self.inputs(data)
        panel, wanted = inputs.panel, category_positions(inputs.panel.categories, category)
        sample = thinned(panel, _OCCASIONS)

        def matrices(count: int) -> list[np.ndarray]:
            sampler = self.sampler(count, seed)
            return [responses.elasticity_matrix(self.aisle(sampler, inputs, at), *sample) for at in wanted]

        return panel.items[np.isin(panel.category_of_item, wanted)], matrices

    def _data_groups(self) -> dict[str, xr.Dataset]:
        forecast = self.forecast(self.data)
        panel, count = forecast.panel, self.posterior.count

        def pointwise() -> np.ndarray:
            what = f"The log-likelihood of {len(panel.purchase_item):,} purchases under {count:,} draws"
            require_memory(2.0 * count * len(panel.purchase_item), what, "Fit with fewer draws=, or use fit.score().")
            found, sampler = np.zeros((count, len(panel.purchase_item))), self.sampler(count, self.settings.seed)
            for category, purchases in forecast.categories("Log-likelihood"):
                if purchases.size:
                    aisle = self.aisle(sampler, self._own_inputs, category)
                    shares = np.concatenate(aisle.sweep(_within, panel.purchase_occasion[purchases]), axis=2)
                    chosen = shares[:, panel.purchase_item[purchases] - aisle.items[0], np.arange(purchases.size)]
                    found[:, purchases] = np.log(np.maximum(chosen, FLOOR))
            return found

        shape = (*self.estimates.draws.shape[:2], len(panel.purchase_item))
        return {
            "log_likelihood": xr.Dataset({"item": on_request(("chain", "draw", "purchase"), shape, float, pointwise)}),
            "observed_data": xr.Dataset({"item": ("purchase", panel.purchase_item)}),
        }


def _within(moments: Moments) -> np.ndarray:
    return moments.choose().within
