"""A fitted model of baskets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd
import xarray as xr

from structural.demand.market import Market
from structural.errors import DataError, require_count, warn
from structural.inference.fits import Fit
from structural.inference.settings import Settings
from structural.numerics.memory import require_memory
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import coordinate, on_request
from structural.results.table import Table
from structural.shopping.baskets import completion, relations, reports, responses, scores
from structural.shopping.baskets.crowds import Crowd
from structural.shopping.baskets.data import Baskets, uncategorised
from structural.shopping.baskets.demand import BasketDemand, BasketParameters
from structural.shopping.baskets.doubts import Doubts
from structural.shopping.baskets.economics import Links
from structural.shopping.baskets.pairs import Chance
from structural.shopping.baskets.tastes import Shoppers, Tastes
from structural.shopping.comparison import overlap_findings
from structural.shopping.data import ShoppingData, require_draws
from structural.shopping.design import Design
from structural.shopping.latent.guides import each_draw
from structural.shopping.latent.labels import located, table_of_draws
from structural.storable import storable

_MAX_PRICES = 50


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ShopperFit(Fit):
    """A fitted `Shopper`.

    Its summary has `sensitivity`, the typical fall in utility per unit of log price; each control's mean coefficient;
    and `checkout_shape`, which is 1 if checkout is a logit alternative and higher if baskets vary less in size.
    Effects come as a `Table`, whose `summary()` has intervals. Where a method takes `items`, a list gives the matrix
    among them, one item gives its column against every item, and None gives the whole matrix.

    Attributes:
        model: The model that was fitted.
        data: The data it was fitted to, with each item in a category of its own.
        trace: The evidence lower bound, learning rate and seconds by epoch.
    """

    model: Any
    design: Design
    data: ShoppingData
    tastes: Tastes
    trace: pd.DataFrame

    @property
    def title(self) -> str:
        panel = self.data.panel
        return (
            f"Shopper, fitted by SVI to {len(panel.purchase_item):,} purchases on {len(self.data.trips):,} trips by "
            f"{len(panel.users):,} users; {len(panel.items):,} items"
        )

    @property
    def items(self) -> pd.Index:
        """The items' labels."""
        return self.design.catalogue.items

    def complementarity(self, items: Any = None, *, draws: int = 200, seed: int = 0) -> Table:
        """What one item adds to the other's utility when it is alone in the basket. Substitutes are negative."""
        self.require_pairs()
        doubts = Doubts(self._chance, self._links, *self._cells(items))
        return self._relation("complementarity", relations.complementarity, items, draws, seed, doubts)

    def exchangeability(self, items: Any = None, *, draws: int = 200, seed: int = 0) -> Table:
        """How differently two items sway the rest of the basket. Near zero, one can stand in for the other."""
        divergence = partial(relations.exchangeability, popularity=self._baskets.sales + 0.5)
        return self._relation("exchangeability", divergence, items, draws, seed)

    def complements(self, count: int = 10, *, draws: int = 400, seed: int = 0) -> Table:
        """The pairs whose complementarity is most surely high."""
        return self._pairs(1, count, draws, seed)

    def substitutes(self, count: int = 10, *, draws: int = 400, seed: int = 0) -> Table:
        """The pairs whose complementarity is most surely low."""
        return self._pairs(-1, count, draws, seed)

    def complete(
        self,
        basket: Any = (),
        *,
        user: Any = None,
        period: Any = None,
        count: int = 10,
        draws: int = 200,
        seed: int = 0,
    ) -> Table:
        """The items most likely to be added next, with their probabilities given that one is.

        Args:
            basket: The items in it so far.
            user: A fitted user; by default an unknown one.
            period: The fitted period whose prices apply; by default the last.
            count: How many items to list.
            draws, seed: For the intervals.
        """
        require_count("count", count, 1)
        require_draws(draws, seed)
        return completion.next_items(self.shoppers(), basket, user, period, count, draws, seed)

    def predict(self, data: ShoppingData | None = None, *, draws: int = 32, seed: int = 0) -> pd.DataFrame:
        """The probability that each item is bought: a row per trip of `data`, by default of the fitted data."""
        require_draws(draws, seed)
        found = completion.purchase_chances(self.crowd(data), draws, seed)
        return pd.DataFrame(found, pd.Index((data or self.data).trips["trip"]), self.items)

    def score(self, held_out: ShoppingData) -> pd.Series:
        """Of purchases given the rest of their baskets: the mean log-probability `item`, and the `top_10` part."""
        return pd.Series(self.purchase_scores(held_out).mean(axis=0), ["item", f"top_{scores.TOP}"], name="score")

    def compare(self, held_out: ShoppingData, others: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The `score` of this fit, of popularity and of `others`, with this fit's `lead` over each and its interval.

        Args:
            held_out: Trips that none of the models was fitted to.
            others: By name, `Shopper` and `PoissonFactorization` models or their fits. By default a Poisson
                factorization and this model without interactions, which are fitted now.
        """
        return completion.comparison(self, held_out, others)

    def elasticities(
        self, items: Any = None, *, at: ShoppingData | None = None, draws: int = 50, seed: int = 0
    ) -> Table:
        """Price elasticities of purchases: the row's item responds to the column's price. Complements are negative.

        Each column is simulated on its own, at prices 10% either side of those of `at`, by default the fitted trips.
        """
        require_draws(draws, seed)
        self.require_prices()
        self.require_pairs()
        rows, columns = self._cells(items)
        if items is None and len(columns) > _MAX_PRICES:
            raise DataError(
                f"Each of {len(columns):,} prices needs a simulation. Name items=, or call own_elasticities()."
            )
        fitted, doubted = responses.cross(self.crowd(at), columns, self.doubts, draws, seed)[:, :, rows]
        labels = (self.items[rows].rename("share"), self.items[columns].rename("price"))
        return Table.of("elasticity", pd.DataFrame(fitted.mean(axis=0), *labels), lambda: doubted)

    def own_elasticities(self, *, at: ShoppingData | None = None, draws: int = 100, seed: int = 0) -> Table:
        """Each item's response to its own price. With look-ahead, it leaves out what comes back through other items."""
        require_draws(draws, seed)
        self.require_prices()
        return table_of_draws("elasticity", responses.own(self.crowd(at), draws, seed)[..., None], self.items)

    def for_users(self, data: ShoppingData, **options: Any) -> "ShopperFit":
        """The fit of the users in `data`, from their trips there alone. Everything about items stays as it is."""
        inherited = {name: getattr(self.settings, name) for name in ("seed", "progress")}
        return self.model.refit_users(self, data, Settings.of("svi", inherited | options))

    def posterior_predictive(self, draws: int = 100, seed: int = 0) -> PredictiveCheck:
        """Compare the sizes of baskets, and the prices paid, with a sample of trips simulated from the fit."""
        require_draws(draws, seed)
        return reports.predictive_check(self.crowd(), draws, seed)

    def parameter_draws(self, draws: int, seed: int = 0) -> BasketParameters:
        crowd = self.crowd()
        require_count("draws", draws, 1)
        require_memory(3.0 * draws * crowd.size * len(self.items), f"{draws:,} draws of trips", "Ask for fewer draws.")
        return jax.tree.map(
            lambda *own: np.stack(own), *each_draw(lambda _, rng: crowd.draw(rng), draws, seed, "Draws")
        )

    def market(self, data: ShoppingData | None = None) -> Market:
        """Every item, with periods as the consumer types."""
        return self.crowd(data).market

    def one_price_market(self, market: Market) -> NoReturn:
        raise DataError(
            "A Shopper's demand is simulated, so firms' prices cannot be solved for. Compare prices with "
            "evaluate(fit, PriceChange(...), costs=...), or fit NestedFactorization."
        )

    def demand_for(self, market: Market, evaluations: int = 1) -> BasketDemand:
        return BasketDemand(self.design.controls.names)

    def shoppers(self, data: ShoppingData | None = None) -> Shoppers:
        baskets = self._baskets if data is None else Baskets.of(self.design, uncategorised(data, "The fit"))
        return Shoppers(self.tastes, self._baskets, baskets)

    def crowd(self, data: ShoppingData | None = None) -> Crowd:
        return Crowd(self.design, self.shoppers(data), np.zeros(len(self.items), bool))

    def doubts(self, focus: np.ndarray) -> Doubts | None:
        if not (self.model.interactions and focus.any()):
            return None
        return Doubts.about(self._chance, self._links, focus, float(self.estimates.estimate[-1]))

    def purchase_scores(self, held_out: ShoppingData) -> np.ndarray:
        for finding in overlap_findings(self.data, uncategorised(held_out, "score()")):
            warn(finding.message)
        shoppers = completion.scorable(self.shoppers(held_out))
        return scores.purchase_scores(shoppers.baskets, scores.by_model(shoppers), 1 + len(self.tastes.horizon))

    def require_prices(self) -> None:
        if not reports.prices_move(self._baskets):
            raise DataError("No price ever moves in the fitted data, so they say nothing of price effects.")

    def require_pairs(self) -> None:
        if self.model.interactions and not reports.tells_pairs_from_tastes(self._baskets):
            raise DataError(
                "Most users were seen on under three baskets, so complements cannot be told from items that the same "
                "people like. Fit users with longer histories, or use complete() and own_elasticities()."
            )

    @cached_property
    def _baskets(self) -> Baskets:
        return Baskets.of(self.design, self.data)

    @cached_property
    def _chance(self) -> Chance:
        return Chance(self._baskets)

    @property
    def _links(self) -> Links:
        return self._interacting.links(self.tastes.guides.centre())

    def _cells(self, items: Any) -> tuple[np.ndarray, np.ndarray]:
        everything = np.arange(len(self.items))
        columns = everything if items is None else located(items, self.items, "item", "items=")
        return columns if pd.api.types.is_list_like(items) else everything, columns

    def _relation(
        self,
        name: str,
        relation: Callable[..., np.ndarray],
        items: Any,
        draws: int,
        seed: int,
        doubts: Doubts | None = None,
    ) -> Table:
        require_draws(draws, seed)
        (rows, columns), tastes = self._cells(items), self._interacting
        require_memory(4.0 * len(rows) * len(self.items), f"The {name} of {len(rows):,} items", "Name fewer items=.")

        def one(_: int, rng: np.random.Generator) -> np.ndarray:
            found = relation(relations.drawn_links(tastes, rng), rows, columns)
            return found if doubts is None else doubts.interactions(found, rng)

        def drawn() -> np.ndarray:
            require_memory(2.0 * draws * len(rows) * len(columns), f"{draws:,} draws of it", "Name fewer items=.")
            return np.array(each_draw(one, draws, seed, "Draws"))

        centre = relation(self._links, rows, columns).astype(float)
        return Table.of(name, pd.DataFrame(centre, self.items[rows], self.items[columns].rename("other")), drawn)

    def _pairs(self, sign: int, count: int, draws: int, seed: int) -> Table:
        require_count("count", count, 1)
        require_draws(draws, seed)
        self.require_pairs()
        pairs, rng = relations.strongest(self._interacting, sign, count), np.random.default_rng(seed)
        (rows, row), (columns, column) = (np.unique(side, return_inverse=True) for side in pairs)
        doubts, fitted = Doubts(self._chance, self._links, rows, columns), np.zeros((len(rows), len(columns)))
        found = np.zeros((draws, len(row), 1))
        for draw in found:
            fitted[row, column] = relations.paired(relations.drawn_links(self.tastes, rng), *pairs)
            draw[:, 0] = doubts.interactions(fitted, rng)[row, column]
        index = pd.MultiIndex.from_arrays([self.items[side] for side in pairs], names=["item", "other"])
        centre = pd.DataFrame({"complementarity": relations.paired(self._links, *pairs)}, index, dtype=float)
        return Table.of("complementarity", centre, lambda: found)

    @property
    def _interacting(self) -> Tastes:
        if not self.model.interactions:
            raise DataError("This model has no interactions. Fit it with interactions=True.")
        return self.tastes

    def _data_groups(self) -> dict[str, xr.Dataset]:
        shape = (*self.estimates.draws.shape[:2], len(self._baskets.item))
        pointwise = partial(scores.by_draw, self.shoppers(), shape[0] * shape[1], self.settings.seed)
        trips = np.repeat(self._baskets.rows, self._baskets.size)
        labels = {
            "trip": ("purchase", coordinate(self.data.trips["trip"])[trips]),
            "bought": ("purchase", coordinate(self.items)[self._baskets.item]),
        }
        return {
            "log_likelihood": xr.Dataset(
                {"item": on_request(("chain", "draw", "purchase"), shape, float, pointwise)}, labels
            ),
            "observed_data": xr.Dataset({"item": ("purchase", self._baskets.item)}, labels),
        }
