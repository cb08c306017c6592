"""Both stages as one NumPyro model, and its posterior by NUTS.

This is the definition that the row-wise objectives are tested against. It evaluates every item on every occasion, so
it is for small data.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from structural.inference.nuts import sample_nuts
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.numerics.batches import map_draws
from structural.numerics.memory import require_memory
from structural.numerics.precision import to_device
from structural.shopping import economics
from structural.shopping.design import Design, Inputs
from structural.shopping.factors import Table, sample_tables
from structural.shopping.panel import tally
from structural.shopping.posterior import Draws, Posterior
from structural.shopping.structure import Structure
from structural.shopping.tastes import Affinity


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelData:
    """What `numpyro_model` takes. `places[category, place]` is an item or -1; `bought` is by `[category, occasion]`."""

    structure: Structure = field(metadata={"static": True})
    priors: dict[str, Any]
    known: dict[str, Any]
    offers: dict[str, Any]
    places: Any
    user: Any
    period: Any
    trips: Any
    bought: Any
    purchases: tuple[Any, Any, Any]

    @classmethod
    def of(
        cls, structure: Structure, design: Design, affinity: Affinity | None, inputs: Inputs, priors: dict[str, Any]
    ) -> "ModelData":
        panel, sizes = inputs.panel, np.diff(inputs.panel.category_starts)
        what = f"The NumPyro model of {len(panel.occasion_user):,} user-periods x {len(panel.items):,} items"
        require_memory(40.0 * len(panel.occasion_user) * len(sizes) * sizes.max(), what, "Use method='svi'.")
        place = np.arange(sizes.max())
        known = {
            "demographics": inputs.demographics,
            "attributes": design.attributes,
            "category": design.category_of_item,
            "presence": design.presence,
        }
        if affinity is not None:
            users = affinity.users[inputs.user_rows]
            known |= {
                "item_rates": economics.affinity(affinity.items, users),
                "category_rates": economics.affinity(affinity.categories, users),
            }
        offers = {
            "price_term": inputs.price_term.T,
            "controls": inputs.controls.swapaxes(1, 2),
            "available": panel.available.T,
        }
        return cls(
            *(structure, priors, known, offers),
            np.where(place < sizes[:, None], panel.category_starts[:-1, None] + place, -1),
            *(panel.occasion_user, panel.occasion_period, panel.occasion_trips),
            tally(panel.purchase_category, panel.purchase_occasion, (len(sizes), len(panel.occasion_user))),
            (
                panel.purchase_category,
                panel.purchase_occasion,
                panel.purchase_item - panel.category_starts[panel.purchase_category],
            ),
        )

    @property
    def sizes(self) -> dict[str, int]:
        items, periods = self.offers["available"].shape
        return {"user": len(self.known["demographics"]), "item": items, "category": len(self.places), "period": periods}

    @property
    def tables(self) -> tuple[Table, ...]:
        wide = self.structure.wide_tables(self.sizes["item"], self.sizes["category"])
        return (*self.structure.item_tables, *self.structure.category_tables, *wide)


def shopping_model(data: ModelData) -> None:
    """It observes `chosen`, each purchase's place in its category, and `bought`, by category and occasion."""
    structure, known, places = data.structure, data.known, data.places
    values = sample_tables(data.tables, data.sizes, data.priors) | known | {"one": jnp.ones((data.sizes["user"], 1))}
    values["category_sensitivity"] = values["category_sensitivity"][known["category"]]
    taste, appeal = (economics.total(terms(values)) for terms in (economics.taste_terms, economics.appeal_terms))
    if structure.residual:
        taste, appeal = taste + values["residual"].T, appeal + values["category_residual"].T
    if structure.affinity:
        taste, appeal = (
            taste + values["affinity"] * known["item_rates"],
            appeal + values["category_affinity"] * known["category_rates"],
        )
    sensitivity = jnp.exp(economics.total(economics.sensitivity_terms(values)))
    slopes = economics.control_slopes(values, structure.control_names, structure.control_units)[known["category"]]
    price_term, controls, available = (
        data.offers[name][..., data.period] for name in ("price_term", "controls", "available")
    )
    utility = economics.utility(taste[:, data.user], sensitivity[:, data.user], price_term, slopes, controls)
    real = (places >= 0)[..., None]
    utility, available = utility[places], available[places] & real
    category, occasion, place = data.purchases
    logits = jnp.where(available, utility, economics.ABSENT)[category, :, occasion]
    numpyro.sample("chosen", dist.Categorical(logits=logits), obs=place)

    nesting = values["lambda"] if structure.nested else 1.0
    reference = economics.reference_value(jnp.where(real, taste[places], economics.ABSENT), known["presence"][places])
    appeal = (appeal - nesting * reference)[:, data.user] + (values["period_effect"] + values["category_period"]).T[
        :, data.period
    ]
    odds = economics.purchase_odds(appeal, nesting, economics.choose(utility, available).inclusive)
    offered = available.any(axis=1)
    numpyro.sample("bought", dist.Binomial(data.trips * offered, logits=jnp.where(offered, odds, 0.0)), obs=data.bought)


def sample_posterior(data: ModelData, settings: Settings) -> tuple[Posterior, Any]:
    """The tables' draws, and the sampler's own record."""
    arrays = to_device(data)
    program = Program.of(shopping_model, arrays)
    chains = sample_nuts(program, arrays, settings)
    sites = map_draws(
        Program.constrain, program, chains.positions.reshape(-1, program.size), arrays, progress=settings.progress
    )
    count, tables, scales = settings.chains * settings.kept, {}, {}
    for table in data.tables:
        if table.scales:
            scales[table.name] = sites[table.scale_name][:, None].astype(np.float32)
        if table.width or table.axis != "user" or not table.name.endswith("residual"):
            values = sites.get(table.name, np.zeros((count, data.sizes.get(table.axis, 1), 0)))
            tables[table.name] = Draws((values * scales.get(table.name, 1.0)).astype(np.float32))
    return Posterior(tables, scales, count), chains
