"""Hierarchical Poisson factorization (Gopalan, Hofman and Blei 2015): who buys what, with no role for prices.

purchases[u, i] ~ Poisson(exposure[u] * presence[i] * users[u] . items[i])
users[u, k] ~ Gamma(shape, activity[u]),  items[i, k] ~ Gamma(shape, popularity[i]),  and gammas for those rates
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.special import digamma

from structural.distributed.calls import collective
from structural.errors import DataError, require_count, require_one_of
from structural.inference.settings import Settings
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads, progress_bar
from structural.results import plots
from structural.results.inference_data import coordinate, to_arviz
from structural.results.intervals import COLUMNS, quantiles, tails
from structural.results.result import Finding, Result
from structural.shopping.data import ShoppingData, require_shopping_data
from structural.shopping.design import Catalogue
from structural.shopping.forecasts import Forecast, Forecaster
from structural.shopping.keys import positions
from structural.shopping.panel import Panel
from structural.shopping.tastes import Affinity
from structural.storable import storable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RATE_SHAPE, _TOLERANCE, _MAX_SWEEPS, _CHUNK = 0.3, 1e-4, 1000, 2**15


class _Counts(NamedTuple):
    purchases: sparse.csr_array
    exposure: np.ndarray
    presence: np.ndarray

    @classmethod
    def of(cls, panel: Panel) -> "_Counts":
        cells, shape = (panel.purchase_user, panel.purchase_item), (len(panel.users), len(panel.items))
        purchases = sparse.csr_array((np.ones(len(panel.purchase_item)), cells), shape)
        return cls(
            purchases,
            panel.user_trips / panel.user_trips.mean(),
            panel.period_trips @ panel.available / panel.period_trips.sum(),
        )


@storable
@dataclass(frozen=True, eq=False, repr=False)
class PoissonFit(Result, Forecaster):
    """A fitted `PoissonFactorization`. `user_factors @ item_factors.T` is the rate of purchases per trip.

    Attributes:
        rates: Draws of each item's purchases per trip, over all the users.
    """

    catalogue: Catalogue
    data: ShoppingData
    user_factors: pd.DataFrame
    item_factors: pd.DataFrame
    rates: np.ndarray
    findings: tuple[Finding, ...]

    @property
    def title(self) -> str:
        return f"Poisson factorization with {self.item_factors.shape[1]} factors: purchases per trip"

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row per item: its purchases per trip when on offer. The factors themselves are not identified."""
        columns = [self.rates.mean(axis=0), self.rates.std(axis=0, ddof=1), *quantiles(self.rates, tails(level))]
        return pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)), self.catalogue.items)

    def plot(self, level: float = 0.95) -> "Figure":
        """The best sellers' rates, with their intervals."""
        return plots.interval_figure(self.summary(level).sort_values("estimate", ascending=False), "Purchases per trip")

    @property
    def idata(self) -> Any:
        """The items' rates, labelled for ArviZ."""
        labels = {"item": coordinate(self.catalogue.items)}
        return to_arviz({"posterior": xr.Dataset({"rate": (("chain", "draw", "item"), self.rates[None])}, labels)})

    def forecast(self, data: ShoppingData, prices: np.ndarray | None = None, seed: int = 0) -> Forecast:
        panel = self.catalogue.aligned(require_shopping_data(data, "The model").panel)
        users, items = self._users(panel.users), self.item_factors.to_numpy()

        def probabilities(category: int, occasions: np.ndarray, draws: int) -> np.ndarray:
            own = panel.items_of(category)
            rates = (items[own] @ users.T)[:, panel.occasion_user[occasions]] * panel.available[
                panel.occasion_period[occasions], own
            ].T
            # A trip holds one item of a category at most, which the model does not know.
            return rates / np.maximum(rates.sum(axis=0) / 0.95, 1)

        return Forecast(panel, probabilities)

    def affinity(self, catalogue: Catalogue) -> Affinity:
        if not catalogue.items.equals(self.catalogue.items):
            raise DataError("affinity= was fitted to other items. Fit it to the same data, or pass the model unfitted.")
        users = np.vstack([self._users(catalogue.users), self._average_user])
        items = self.item_factors.to_numpy()
        parts = (items, np.add.reduceat(items, catalogue.category_starts[:-1]))
        return Affinity(
            users.astype(np.float32), *((part / (part @ users[-1])[:, None]).astype(np.float32) for part in parts)
        )

    @property
    def _average_user(self) -> np.ndarray:
        return np.average(self.user_factors, axis=0, weights=self.data.panel.user_trips)

    def _users(self, labels: pd.Index) -> np.ndarray:
        return np.vstack([self.user_factors, self._average_user])[positions(labels, self.catalogue.users)]


@storable
@dataclass(frozen=True)
class PoissonFactorization:
    """Hierarchical Poisson factorization of users' purchase counts. It ignores prices, so it has no counterfactuals.

    Args:
        factors: The number of non-negative factors.
        shape: Of the factors' gamma priors. Below 1, each user and item loads on a few.
    """

    factors: int = 40
    shape: float = 0.3

    def __post_init__(self) -> None:
        require_count("factors", self.factors, 1)
        if not isinstance(self.shape, int | float) or not 0 < self.shape < np.inf:
            raise DataError(f"shape= is a positive number, not {self.shape!r}.")

    @collective()
    def fit(self, data: ShoppingData, method: str = "svi", **options: Any) -> PoissonFit:
        """Variational inference by coordinate ascent, whose steps have a closed form. For `options` see `Settings`."""
        require_one_of("method", method, ("svi",))
        settings, panel = Settings.of(method, options), require_shopping_data(data, "fit()").panel
        counts, rng = _Counts.of(panel), np.random.default_rng(settings.seed)
        require_memory(8.0 * self.factors * sum(counts.purchases.shape), f"{self.factors:,} factors", "Use fewer.")
        users, items, finding = self._ascend(counts, rng, settings)
        per_trip = 1 / panel.user_trips.mean()
        means = [
            pd.DataFrame(shape / rate, labels).rename_axis(columns="factor")
            for (shape, rate), labels in ((users, panel.users), (items, panel.items))
        ]
        crowd = counts.exposure @ means[0].to_numpy() / counts.exposure.sum() * per_trip
        rates = np.stack([rng.gamma(items[0], 1 / items[1]) @ crowd for _ in range(min(settings.kept, 400))])
        fit = PoissonFit(Catalogue.of(panel), data.training_only(), means[0] * per_trip, means[1], rates, (finding,))
        fit.warn_of_problems()
        return fit

    def numpyro_model(self, data: ShoppingData) -> None:
        """The model as a NumPyro function. It forms the users x items table, so it is for small data."""
        counts, sides = _Counts.of(data.panel), []
        for name, rate, size in zip(("user", "item"), ("activity", "popularity"), counts.purchases.shape, strict=True):
            with numpyro.plate(name, size):
                own = numpyro.sample(rate, dist.Gamma(_RATE_SHAPE, _RATE_SHAPE))
                sides.append(
                    numpyro.sample(
                        f"{name}_factors", dist.Gamma(self.shape, own[:, None]).expand((size, self.factors)).to_event(1)
                    )
                )
        mean = counts.exposure[:, None] * counts.presence * (sides[0] @ sides[1].T)
        numpyro.sample("purchases", dist.Poisson(mean), obs=counts.purchases.toarray().astype(int))

    def _ascend(self, counts: _Counts, rng: np.random.Generator, settings: Settings) -> tuple[Any, Any, Finding]:
        """The gamma guides of users and of items, each as shapes and rates."""
        matrix = counts.purchases
        start = np.sqrt(matrix.shape[0] * matrix.shape[1] * self.factors / matrix.sum())
        guides = [
            (1 + rng.uniform(0, 0.3, (size, self.factors)), np.full((size, self.factors), start))
            for size in matrix.shape
        ]
        rows, before, limit = (
            np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)),
            -np.inf,
            settings.max_steps or _MAX_SWEEPS,
        )
        with progress_bar("Poisson factorization", None, settings.progress) as bar:
            for sweep in range(limit):
                weights = [np.exp(digamma(shape)) / rate for shape, rate in guides]
                totals = _paired_products(weights[0], weights[1], rows, matrix.indices)
                ratios = sparse.csr_array((matrix.data / totals, matrix.indices, matrix.indptr), matrix.shape)
                shapes = (weights[0] * (ratios @ weights[1]), weights[1] * (ratios.T @ weights[0]))
                reach = (counts.exposure, counts.presence)
                for side in (0, 1):
                    (shape, rate), other = guides[side], guides[1 - side]
                    prior_rate = (_RATE_SHAPE + self.factors * self.shape) / (_RATE_SHAPE + (shape / rate).sum(axis=1))
                    expected = np.outer(reach[side], np.einsum("r,rk->k", reach[1 - side], other[0] / other[1]))
                    guides[side] = (self.shape + shapes[side], prior_rate[:, None] + expected)
                bar.update()
                fit = float((matrix.data * np.log(totals)).sum() / matrix.data.sum())
                if sweep >= 30 and abs(fit - before) < _TOLERANCE:
                    return guides[0], guides[1], Finding(f"Coordinate ascent converged in {sweep + 1:,} sweeps.")
                before = fit
        return (
            guides[0],
            guides[1],
            Finding(f"Coordinate ascent has not converged after {limit:,} sweeps. Raise max_steps=.", True),
        )


def _paired_products(left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    def products(begin: int) -> np.ndarray:
        return np.einsum("nk,nk->n", left[rows[begin : begin + _CHUNK]], right[columns[begin : begin + _CHUNK]])

    return np.concatenate(map_threads(products, range(0, len(rows), _CHUNK)))
