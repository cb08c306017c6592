"""The rows of a fit's summary, and its predictive check."""

import numpy as np

from structural.inference.estimates import Estimates, Variable
from structural.inference.settings import Settings
from structural.results.checks import PredictiveCheck
from structural.shopping.design import Design, Inputs
from structural.shopping.panel import Panel
from structural.shopping.posterior import Posterior
from structural.shopping.structure import Structure
from structural.shopping.tastes import Aisle, Moments

_CHECK_CELLS = 2**21


def estimates(posterior: Posterior, structure: Structure, design: Design, settings: Settings) -> Estimates:
    """Means over these categories, items and users. The data fix those, but not how a sum divides among its tables."""
    tables, labels = posterior.tables, (("category", tuple(design.catalogue.categories.tolist())),)
    category = design.category_of_item
    member = (category[:, None] == np.arange(category.max() + 1)) / np.bincount(category)
    by_item = _centres(posterior, "item_sensitivity")[..., 0]
    by_item = by_item + (
        _centres(posterior, "item_price_factors")
        * _centres(posterior, "user_price_factors").mean(axis=1, keepdims=True)
    ).sum(axis=2)
    logs = (tables["log_sensitivity"].values + tables["category_sensitivity"].values)[..., 0] + by_item @ member
    logs = logs + _centres(posterior, "user_sensitivity").sum(axis=2).mean(axis=1, keepdims=True)
    if settings.method == "svi":
        logs = logs + _item_noise(posterior, member, settings.seed)
    columns = {Variable("sensitivity", labels): np.exp(logs)}
    own = tables["category_controls"].values.mean(axis=1) * structure.control_units
    for at, (name, site) in enumerate(zip(design.controls.names, structure.control_names, strict=True)):
        columns[Variable(name)] = tables[site].values[:, 0] + own[:, at, None]
    if structure.affinity:
        columns |= {
            Variable(name): tables[name].values[:, 0] for name in ("affinity", "category_affinity") if name in tables
        }
    if "lambda" in tables and structure.nested:
        columns[Variable("lambda", labels)] = tables["lambda"].values[..., 0]
    draws = np.concatenate(list(columns.values()), axis=1, dtype=float)
    return Estimates.from_draws(list(columns), draws.reshape(settings.chains, settings.kept, -1))


def _centres(posterior: Posterior, name: str) -> np.ndarray:
    """`[draw, row, width]`; after SVI, the guide's means as one draw."""
    table = posterior.tables[name]
    return table.values if hasattr(table, "values") else table.loc[None]


def _item_noise(posterior: Posterior, member: np.ndarray, seed: int) -> np.ndarray:
    variance = posterior.tables["item_sensitivity"].scale[:, 0] ** 2 @ member**2
    return np.sqrt(variance) * np.random.default_rng(seed).standard_normal((posterior.count, len(variance)))


def predictive_check(inputs: Inputs, aisles: list[Aisle], seed: int) -> PredictiveCheck:
    panel = inputs.panel
    occasions = np.sort(
        np.random.default_rng(seed).permutation(len(panel.occasion_user))[: max(2048, _CHECK_CELLS // len(panel.items))]
    )

    def simulate(moments: Moments) -> np.ndarray:
        rng = np.random.default_rng([seed, moments.aisle.category, moments.occasions[0]])
        choice = moments.choose()
        bought = rng.binomial(panel.occasion_trips[moments.occasions], moments.buy(choice))
        draw, occasion = (np.repeat(index, bought[bought > 0]) for index in np.nonzero(bought))
        chances = np.cumsum(choice.within[draw, :, occasion], axis=1)
        place = (chances < rng.random((len(draw), 1)) * chances[:, -1:]).sum(axis=1)
        return _totals(panel, inputs, draw, len(bought), moments.occasions[occasion], moments.aisle.items[place])

    simulated = sum(sum(aisle.sweep(simulate, occasions)) for aisle in aisles)
    seen = np.isin(panel.purchase_occasion, occasions)
    observed = _totals(
        panel, inputs, np.zeros(seen.sum(), int), 1, panel.purchase_occasion[seen], panel.purchase_item[seen]
    )

    def statistics(totals: np.ndarray) -> np.ndarray:
        return np.column_stack([totals[:, 0] / panel.occasion_trips[occasions].sum(), totals[:, 1:] / totals[:, :1]])

    labels = (
        "purchases per trip",
        "mean price term paid",
        "bought at least 20% below the mean price",
        "bought above the mean price",
    )
    return PredictiveCheck("posterior", labels, statistics(observed)[0], statistics(np.asarray(simulated)))


def _totals(
    panel: Panel, inputs: Inputs, draw: np.ndarray, draws: int, occasion: np.ndarray, item: np.ndarray
) -> np.ndarray:
    paid = inputs.price_term[panel.occasion_period[occasion], item]
    return np.column_stack([np.bincount(draw, part, draws) for part in (None, paid, paid < -0.21, paid > 0)])
