"""The unknowns of the nested factorization, and their default priors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from structural.errors import DataError, suggestion
from structural.shopping.factors import Table
from structural.storable import storable

RESIDUALS = ("residual", "category_residual")


@storable
@dataclass(frozen=True)
class Structure:
    """The sizes and switches that fix the model's equations. A table of width zero is left out.

    Attributes:
        controls: Each control's name, and the size of a typical coefficient on it.
    """

    factors: int
    price_factors: int
    category_factors: int
    demographics: int
    attributes: int
    controls: tuple[tuple[str, float], ...]
    residual: bool
    random_price: bool
    nested: bool
    affinity: bool

    @property
    def control_names(self) -> tuple[str, ...]:
        return tuple(f"control[{name}]" for name, _ in self.controls)

    @property
    def control_units(self) -> np.ndarray:
        return np.array([unit for _, unit in self.controls], np.float32)

    @property
    def users_differ(self) -> bool:
        """Whether any of their tastes for items is unknown."""
        return self.residual or any(table.width for table in self.item_tables if table.axis == "user")

    @property
    def item_tables(self) -> tuple[Table, ...]:
        return (
            Table("intercept", "item", 1, "own"),
            Table("item_factors", "item", self.factors, start=0.3, by_column=True),
            Table("user_factors", "user", self.factors, "standard"),
            Table("demographic_taste", "item", self.demographics, start=0.1),
            Table("attribute_taste", "user", self.attributes),
            Table("affinity", "all", int(self.affinity), "own"),
            *(Table(f"control[{name}]", "all", 1, "own", unit=unit) for name, unit in self.controls),
            Table("category_controls", "category", len(self.controls), start=0.1),
            Table("log_sensitivity", "all", 1, "own"),
            Table("lambda", "category", int(self.nested), "own", unit=4.0),
            Table("category_sensitivity", "category", 1),
            Table("item_sensitivity", "item", 1),
            Table("user_sensitivity", "user", int(self.random_price), start=0.3),
            Table("demographic_sensitivity", "all", self.demographics, start=0.05),
            Table("item_price_factors", "item", self.price_factors, by_column=True),
            Table("user_price_factors", "user", self.price_factors, "standard"),
        )

    @property
    def category_tables(self) -> tuple[Table, ...]:
        return (
            Table("category_intercept", "category", 1, "own"),
            Table("user_activity", "user", int(self.residual or self.category_factors > 0), start=0.5),
            Table("category_factors", "category", self.category_factors, start=0.3, by_column=True),
            Table("user_category_factors", "user", self.category_factors, "standard"),
            Table("demographic_appeal", "category", self.demographics, start=0.05),
            Table("category_affinity", "all", int(self.affinity), "own"),
            Table("period_effect", "period", 1, start=0.1),
        )

    def timing_tables(self, categories: int) -> tuple[Table, Table]:
        """The item stage's own period effects, which are discarded after it."""
        return Table("timing_season", "period", 1, start=0.1), Table("timing_period", "period", categories, start=0.1)

    def wide_tables(self, items: int, categories: int) -> tuple[Table, Table, Table]:
        """The tables whose width depends on the catalogue: the two residuals and the period effects by category."""
        return (
            Table("residual", "user", items * self.residual, start=1.0),
            Table("category_residual", "user", categories * self.residual, start=0.6),
            Table("category_period", "period", categories, start=0.1),
        )

    def priors(self, given: Mapping[str, Any]) -> dict[str, dist.Distribution]:
        """The defaults follow the scale of the controls; nothing else has units."""
        tables = [
            table
            for table in (*self.item_tables, *self.category_tables, *self.wide_tables(1, 1), *self.timing_tables(1))
            if table.width
        ]
        own = {
            "intercept": dist.Normal(0.0, 3.0),
            "category_intercept": dist.Normal(-2.0, 3.0),
            "log_sensitivity": dist.Normal(0.5, 1.0),
            "lambda": dist.Uniform(0.0, 1.0),
        }
        priors = {
            table.name: own.get(table.name, dist.Normal(0.0, 2 * table.unit))
            for table in tables
            if table.prior == "own"
        }
        for table in filter(lambda table: table.scales, tables):
            priors[table.scale_name] = dist.HalfNormal(
                2.0 if table.name in RESIDUALS else 0.5 if "sens" in table.name else 1.0
            )
        # Few items or categories cannot rule out a scale of zero, at which all would claim the precision of their mean.
        priors |= {f"sd[{axis}_sensitivity]": dist.LogNormal(-1.2, 0.5) for axis in ("item", "category")}
        given = {f"control[{name}]" if name in dict(self.controls) else name: prior for name, prior in given.items()}
        for name, prior in given.items():
            if name not in priors:
                raise DataError(f"priors= names {name!r}, which this model does not have. {suggestion(name, priors)}")
            _check(name, prior)
        return priors | given


def _check(name: str, prior: Any) -> None:
    if not isinstance(prior, dist.Distribution) or prior.shape() or prior.support.is_discrete:
        raise DataError(f"The prior of {name!r} must be a NumPyro distribution of one continuous number.")
    if name.endswith("intercept") and prior.support is not constraints.real:
        raise DataError(f"The prior of {name!r} must allow any real number.")
    lowest, highest = (getattr(prior.support, bound, np.inf) for bound in ("lower_bound", "upper_bound"))
    if name.startswith("sd[") and (lowest, highest) != (0, np.inf):
        raise DataError(f"The prior of {name!r} must cover the positive numbers, as HalfNormal and LogNormal do.")
    if name == "lambda" and not 0 <= lowest < np.inf:
        raise DataError("The prior of 'lambda' must not allow negative values.")
