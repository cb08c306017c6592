"""The model of baskets as users write it, and its estimation."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from structural.distributed.calls import collective
from structural.distributed.checkpoints import resumable
from structural.errors import DataError, require_count, require_one_of
from structural.inference.settings import Settings
from structural.numerics.precision import in_float64
from structural.shopping.baskets import economics, objective, reports
from structural.shopping.baskets.data import Baskets, bind, steps_of, uncategorised
from structural.shopping.baskets.estimation import Estimation, sizes
from structural.shopping.baskets.fits import ShopperFit
from structural.shopping.baskets.levels import anchored
from structural.shopping.baskets.objective import Store
from structural.shopping.baskets.pairs import Pairs, screened
from structural.shopping.baskets.spreads import widened
from structural.shopping.baskets.starts import first_values
from structural.shopping.baskets.tastes import Tastes
from structural.shopping.data import ShoppingData
from structural.shopping.design import Catalogue
from structural.shopping.factors import Table, sample_tables
from structural.shopping.latent.objective import priors_of
from structural.storable import storable

_HORIZON, _NUMPYRO_ORDERS = 32, 32
_PRIORS = {
    "intercept": dist.Normal(-3.0, 3.0),
    "log_sensitivity": dist.Normal(0.5, 1.0),
    "pairs": dist.Normal(0.0, 2.0),
    "controls": dist.Normal(0.0, 1.0),
    "log_checkout_shape": dist.Normal(0.0, 2.0),
    "log_habit_shape": dist.Normal(1.0, 2.0),
    "sd[item_sensitivity]": dist.LogNormal(-1.2, 0.5),
    "sd[user_sensitivity]": dist.HalfNormal(0.5),
    "sd[item_price_factors]": dist.HalfNormal(0.5),
}


@storable
@dataclass(frozen=True)
class Shopper:
    """A basket as a sequence of choices that ends in checkout, each swayed by the items already in it.

    This is the model of Ruiz, Athey and Blei. It needs no categories and no recorded order.

    Args:
        factors: Latent factors of taste. All factors have learned scales, so spare ones shrink away.
        interaction_factors: Latent factors of complements, and as many of substitutes. Pairs that stand out from the
            data also get an interaction of their own.
        price_factors: Latent factors of the log of price sensitivity.
        season_factors: Latent factors of which items sell in which periods.
        controls: Columns of `prices`, such as promotions.
        interactions: Whether the items in a basket sway the next choice at all.
        habits: Give each user a liking of their own for each item, beyond the factors.
        look_ahead: Shoppers value an item also for what it does to their next choice, among the 32 best sellers or
            as many as are given here.
        samples: The number of items that a step of the first round of epochs evaluates; 128 by default. Later rounds
            evaluate at least as many, and on small data all.
        orders: How many random orders of each basket are weighed, an even number. By default 16 on large data and up
            to 64 on small.
        priors: NumPyro distributions for `log_sensitivity`, `controls`, `intercept`, `pairs`, `log_checkout_shape`,
            `log_habit_shape`, or a scale such as `sd[complement_factors]`.
    """

    factors: int = 32
    interaction_factors: int = 8
    _: KW_ONLY
    price_factors: int = 2
    season_factors: int = 4
    controls: Sequence[str] = ()
    interactions: bool = True
    habits: bool = True
    look_ahead: bool | int = False
    samples: int | None = None
    orders: int | None = None
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("factors", "interaction_factors", "price_factors", "season_factors"):
            require_count(name, getattr(self, name), 0)
        if self.samples is not None:
            require_count("samples", self.samples, 8)
        for name in ("interactions", "habits"):
            require_one_of(name, getattr(self, name), (True, False))
        if not isinstance(self.look_ahead, bool):
            require_count("look_ahead", self.look_ahead, 0)
        if self.look_ahead and not self.interactions:
            raise DataError("Without interactions there is nothing to look ahead to. Leave out look_ahead=.")
        if self.orders is not None:
            require_count("orders", self.orders, 2)
            if self.orders % 2:
                raise DataError(f"Orders come in mirrored pairs, so orders= must be even, not {self.orders}.")
        controls = (self.controls,) if isinstance(self.controls, str) else self.controls
        object.__setattr__(self, "controls", tuple(() if controls is None else controls))

    @collective()
    @resumable
    @in_float64
    def fit(
        self, data: ShoppingData, method: str = "svi", *, priors: Mapping[str, Any] | None = None, **options: Any
    ) -> ShopperFit:
        """Estimate the model by stochastic variational inference.

        Args:
            data: The training trips. Categories are ignored.
            method: `"svi"`.
            priors: Added to the model's own `priors`.
            **options: `seed`, `progress` and the others of `Settings`. `max_steps` counts epochs.
        """
        require_one_of("method", method, ("svi",))
        model = self if priors is None else dataclasses.replace(self, priors={**(self.priors or {}), **priors})
        settings, data = Settings.of(method, options), uncategorised(data, "fit()").training_only()
        design = bind(data, tuple(self.controls))
        baskets = Baskets.of(design, data)
        store = model._store(baskets)
        tables = model._tables(baskets, store)
        starts = first_values(baskets, {t.name: t.width for t in tables}, np.random.default_rng(settings.seed))
        estimation = model._estimation(baskets, store, tables, settings)
        guides, exposure, solution = estimation.run(starts)
        pairs = Pairs(store.partners, store.pair)
        guides, excess = widened(guides, baskets, pairs, sampled=estimation.samples < len(baskets.sales))
        tastes = Tastes(guides, exposure, store.horizon, bool(store.never_empty), pairs)
        findings = (
            solution.finding("SVI"),
            *reports.findings(model, baskets, tastes, excess, estimation.samples),
            *data.audit().findings,
        )
        estimates = reports.estimates(guides, design, settings)
        fit = ShopperFit(settings, estimates, None, {}, findings, model, design, data, tastes, solution.trace)
        fit = anchored(fit)
        fit.warn_of_problems()
        return fit

    @in_float64
    def refit_users(self, fit: ShopperFit, data: ShoppingData, settings: Settings) -> ShopperFit:
        data = uncategorised(data, "for_users()").training_only()
        baskets, was = Baskets.of(fit.design, data), fit.tastes
        held = was.guides.of(period=baskets.inputs.period_rows)
        never_empty = np.float32(was.never_empty and baskets.size.all())
        store = Store(baskets.shelf, was.horizon, never_empty, was.pairs.partners, was.pairs.pair)
        tables = tuple(t._replace(width=held.tables[t.name].loc.shape[1]) for t in self._tables(baskets, store))
        guides, exposure, solution = self._estimation(baskets, store, tables, settings).run({}, held)
        own = dataclasses.replace(
            fit,
            findings=(solution.finding("SVI"),),
            design=dataclasses.replace(fit.design, catalogue=Catalogue.of(baskets.panel)),
            data=data,
            tastes=dataclasses.replace(was, guides=guides, exposure=exposure),
            trace=solution.trace,
        )
        return anchored(own)

    def numpyro_model(self, data: ShoppingData) -> None:
        """The model as a NumPyro function. It evaluates every item at every step, so it is for small data.

        The baskets enter as a factor, summed over the same random orders at every call.
        """
        with jax.ensure_compile_time_eval():
            data = uncategorised(data, "numpyro_model()")
            baskets = Baskets.of(bind(data, tuple(self.controls)), data)
            (users, items), store = baskets.by_user.shape, self._store(baskets)
            rng, tables = np.random.default_rng(0), self._tables(baskets, store)
            steps = steps_of(baskets, np.arange(users), store.partners, self.orders or _NUMPYRO_ORDERS, rng)
        values = sample_tables(tables, dict(sizes(users, store)), priors_of(tables, _PRIORS, self.priors))
        taste, (steps, store) = economics.taste(values), jax.tree.map(jnp.asarray, (steps, store))
        if self.habits:
            shape = jnp.broadcast_to(economics.habit_shape(values), taste.shape)
            taste += jnp.log(numpyro.sample("habit", dist.Gamma(shape, shape).to_event(2)))
        walked, shape = objective.walk(values, taste, steps, store, jnp.arange(items)), values["log_checkout_shape"]
        totals = objective.totals_of(walked.rates.sum(axis=-1), steps)
        found = economics.log_probability(walked.chosen, totals, steps.size, jnp.exp(shape[0, 0]), store.never_empty)
        numpyro.factor("baskets", found.sum())

    def _tables(self, baskets: Baskets, store: Store) -> tuple[Table, ...]:
        (users, items), (periods, _, columns) = baskets.by_user.shape, baskets.shelf.shape
        tastes, links = (
            min(self.factors, users // 2, items // 2),
            min(self.interaction_factors, items // 4) * self.interactions,
        )
        seasons, prices = min(self.season_factors, periods // 4, items // 4), min(self.price_factors, items)
        return (
            Table("user_level", "user", 1, start=0.6),
            Table("user_factors", "user", tastes, "standard"),
            Table("user_sensitivity", "user", 1),
            Table("user_price_factors", "user", prices, "standard"),
            Table("intercept", "item", 1, "own"),
            Table("item_factors", "item", tastes, start=0.25, by_column=True),
            Table("complement_factors", "item", links, start=0.15, by_column=True),
            Table("substitute_factors", "item", links, start=0.15, by_column=True),
            Table("item_sensitivity", "item", 1, start=0.3),
            Table("item_price_factors", "item", prices, start=0.1, by_column=True),
            Table("item_seasons", "item", seasons, start=0.1, by_column=True),
            Table("item_controls", "item", columns - 2, start=0.05, by_column=True),
            Table("item_habit", "item", int(self.habits), start=0.3),
            Table("pairs", "pair", min(store.pair.shape[1], 1), "own", unit=2.0),
            Table("period_level", "period", 1, start=0.1),
            Table("period_factors", "period", seasons, "standard"),
            Table("log_sensitivity", "all", 1, "own"),
            Table("controls", "all", columns - 2, "own", unit=0.25),
            Table("log_checkout_shape", "all", 1, "own"),
            Table("log_habit_shape", "all", int(self.habits), "own"),
        )

    def _store(self, baskets: Baskets) -> Store:
        if not baskets.item.size or len(baskets.sales) < 2:
            raise DataError("A model of baskets needs at least two items, and some purchases of them.")
        horizon = np.argsort(-baskets.sales, kind="stable")[: _HORIZON if self.look_ahead is True else self.look_ahead]
        pairs = screened(baskets) if self.interactions else Pairs.of(horizon[:0], horizon[:0], len(baskets.sales))
        return Store(
            baskets.shelf, horizon.astype(np.int32), np.float32(baskets.size.all()), pairs.partners, pairs.pair
        )

    def _estimation(self, baskets: Baskets, store: Store, tables: tuple[Table, ...], settings: Settings) -> Estimation:
        return Estimation(self, baskets, store, tables, priors_of(tables, _PRIORS, self.priors), settings)
