"""A model's moment conditions on some data: their values, slopes and covariance."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import block_diag

from structural.errors import DataError, listing
from structural.markets.binding import build_markets
from structural.markets.data import MarketData, as_list
from structural.markets.demand import LOG_ODDS, LOG_WITHIN, NEST
from structural.markets.equations import Equation
from structural.markets.micro import OF, TIMES, micro_covariance
from structural.markets.outcomes import Implied, Inverter, Outcomes, nest_members
from structural.markets.specification import Specification
from structural.markets.terms import term_matrix
from structural.numerics.linear import dependent_columns, inverse_root
from structural.tables.frames import column_name

if TYPE_CHECKING:
    from structural.markets.models import BLP


class Moments:
    """The moments are each equation's `basis.T @ errors`, then each survey mean's gap. They are sums, not means.

    They equal `implied(vector[searched]) - linear @ vector`, so all other parameters have a closed form.
    """

    def __init__(self, model: "BLP", specification: Specification, data: MarketData) -> None:
        self.model, self.data, layout = model, data, specification
        self.endogenous = {data.price, *(column_name(data.table, c, "endogenous=") for c in as_list(model.endogenous))}
        sides = [(layout.linear, "linear", data.instruments, model.absorb)]
        if layout.costs is not None:
            sides.append((layout.costs, "costs", data.cost_instruments, model.absorb_costs))
        self.equations = [
            Equation.of(
                data,
                terms,
                layout.encoding,
                layout.places[part],
                endogenous=self.endogenous,  # type: ignore[arg-type]
                instruments=instruments,
                effects=as_list(effects),
            )
            for terms, part, instruments, effects in sides
        ]
        self.surveyed = np.array([moment.value for moment in model.micro], float)
        blocks = [np.zeros((equation.basis.shape[1], layout.size)) for equation in self.equations]
        for block, equation in zip(blocks, self.equations, strict=True):
            block[:, equation.places] = equation.basis.T @ equation.terms
        self.linear = np.vstack([*blocks, np.zeros((self.surveyed.size, layout.size))])
        self._require_enough(layout)
        self.markets, self.agents = build_markets(model, layout, data, estimating=True)
        self.taste_values = term_matrix(layout.tastes, layout.encoding, data.frame, data.locate)
        left = np.linalg.norm(self.equations[0].absorb(self.taste_values), axis=0)
        hidden = left < 1e-9 * np.linalg.norm(self.taste_values, axis=0)
        hidden[np.flatnonzero(layout.signs)] = False
        absorbed = tuple(term for term, gone in zip(layout.tastes, hidden, strict=True) if gone)
        self.specification = dataclasses.replace(layout, symmetric=self.agents.symmetric, absorbed=absorbed)
        self.outcomes = Outcomes(self.specification, self.surveyed.size)
        self.clusters = None if data.cluster is None else data.labels(data.cluster)[0]
        self._require_variation()

    @cached_property
    def invert(self) -> Inverter:
        return Inverter(self.outcomes, self.markets)

    @property
    def count(self) -> int:
        return len(self.linear)

    @property
    def groups(self) -> int:
        """The number of independent units."""
        return len(self.data.frame) if self.clusters is None else int(self.clusters.max()) + 1

    def nonlinear(self, implied: Implied) -> np.ndarray:
        """`[moment, 1 + searched parameter]`: the part that depends on the inversion, and its slopes."""
        sums = [implied.rows[:, index] @ equation.basis for index, equation in enumerate(self.equations)]
        micro = implied.micro - self.surveyed * (np.arange(len(implied.micro)) == 0)[:, None]
        return np.hstack([*sums, micro]).T

    def at(self, vector: np.ndarray, invert: Inverter | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The moments, and their Jacobian in all the parameters."""
        searched = self.specification.searched
        found, jacobian = self.nonlinear((invert or self.invert)(vector[searched])), -self.linear
        jacobian[:, searched] += found[:, 1:]
        return found[:, 0] - self.linear @ vector, jacobian

    def errors(self, vector: np.ndarray) -> list[np.ndarray]:
        """The unobserved quality of each row and, with a cost side, its unobserved cost."""
        outcomes = self.invert(vector[self.specification.searched]).rows[0]
        return [equation.errors(outcome, vector) for equation, outcome in zip(self.equations, outcomes, strict=True)]

    def error_slopes(self, vector: np.ndarray) -> list[np.ndarray]:
        """For each equation, `[row, parameter]`: the slopes of its errors."""
        searched, found = self.specification.searched, []
        for index, equation in enumerate(self.equations):
            slopes = np.zeros((len(equation.terms), vector.size))
            slopes[:, equation.places] = -equation.terms
            slopes[:, searched] += equation.absorb(self.invert(vector[searched]).rows[1:, index].T)
            found.append(slopes)
        return found

    def by_group(self, vector: np.ndarray) -> np.ndarray:
        """`[cluster or row, moment]`: the centred parts of the equations' moments."""
        errors = zip(self.equations, self.errors(vector), strict=True)
        parts = np.hstack([equation.basis * error[:, None] for equation, error in errors])
        return self.cluster_sums(parts - parts.mean(axis=0))

    def covariance(self, vector: np.ndarray) -> np.ndarray:
        """Of the moments: centred, robust or clustered, and with no small-sample factor."""
        totals = self.by_group(vector)
        if not self.surveyed.size:
            return totals.T @ totals
        products = self.markets.prepared(Outcomes.products, self.outcomes, vector[self.specification.searched])
        micro = micro_covariance(self.model.micro, products(vector[self.specification.searched])[1].sum(axis=-1))
        if (same := dependent_columns(micro)).size:
            raise DataError(
                f"The micro moments {listing([str(self.model.micro[index]) for index in same])} are collinear. "
                "Remove one, or give moments from different surveys different survey= labels."
            )
        return block_diag(totals.T @ totals, micro)

    def cluster_sums(self, parts: np.ndarray) -> np.ndarray:
        return (
            parts if self.clusters is None else np.column_stack([np.bincount(self.clusters, part) for part in parts.T])
        )

    @cached_property
    def logit(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Without tastes, by 2SLS: the linear coefficients, the lambdas, and the spread of the errors."""
        features, equation = self.markets.rows.features, self.equations[0]
        within = nest_members(self.specification, features[NEST][0]) * features[LOG_WITHIN]
        coefficients, errors = equation.two_stage(features[LOG_ODDS][0], within.T)
        linear, closeness = np.split(coefficients, [equation.places.size])
        return linear, 1 - closeness, float(errors.std()) or 1.0

    @cached_property
    def first_weights(self) -> np.ndarray:
        """The root of the first step's weighting matrix: that of 2SLS, with each block in its own typical error."""
        spreads = [self.logit[2]]
        if self.specification.costs is not None:
            prices = self.markets.rows.prices[0]
            outcome = np.log(prices) if self.specification.log_costs else prices
            spreads.append(self.equations[1].two_stage(outcome, np.zeros((prices.size, 0)))[1].std() or 1.0)
        spreads = np.repeat(spreads, [equation.basis.shape[1] for equation in self.equations]).tolist()
        for index, moment in enumerate(self.model.micro):
            of, times = self.markets.consumer_features[f"{OF}{index}"], self.markets.rows.features[f"{TIMES}{index}"]
            mean, square = (
                np.average(of**power, weights=self.agents.weights) * np.mean(times**power) for power in (1, 2)
            )
            spreads.append(np.sqrt(max(square - mean**2, 0.0) / moment.observations) or 1.0)
        return np.diag(1 / np.array(spreads))

    def efficient_weights(self, covariance: np.ndarray) -> np.ndarray | None:
        """The root of the covariance's inverse, if it has one."""
        few = self.groups <= self.count - self.surveyed.size
        return None if few or dependent_columns(covariance, 1e-13).size else inverse_root(covariance, 1e-13).T

    def _require_enough(self, layout: Specification) -> None:
        demand = self.equations[0]
        needing = [layout.names[place] for place in sorted({*demand.places[demand.endogenous], *layout.searched})]
        remedy = (
            "Add columns to instruments= in MarketData; markets.differentiation_instruments builds some from the "
            "features. To take the price as exogenous, list it among the instruments."
        )
        if self.count < layout.size:
            spare = self.count - layout.size + len(needing)
            raise DataError(
                f"There are fewer moments ({self.count}) than parameters ({layout.size}): {listing(needing, 20)} need "
                f"{len(needing)} excluded instruments or micro moments, and there are {spare} "
                f"({listing([*self.data.instruments, *self.data.cost_instruments], 10) or 'none'}). {remedy}"
            )
        for equation in self.equations:
            solved = np.setdiff1d(equation.places[equation.endogenous], layout.searched)
            if equation.excluded.shape[1] < solved.size:
                names = listing([layout.names[place] for place in solved])
                raise DataError(f"There are too few instruments for the endogenous terms {names}. {remedy}")

    def _require_variation(self) -> None:
        layout, features = self.specification, self.markets.rows.features
        if (idle := ~self.taste_values.any(axis=0)).any():
            names = listing([term.name for term, zero in zip(layout.tastes, idle, strict=True) if zero])
            raise DataError(f"{names} is zero in every row, so tastes for it cannot be estimated. Remove it.")
        if (lonely := ~(nest_members(layout, features[NEST][0]) * features[LOG_WITHIN]).any(axis=1)).any():
            names = listing([layout.names[place] for place in layout.places["lambdas"][lonely]])
            raise DataError(
                f"No market has two items in the nest of {names}, so it cannot be estimated. Use wider nests, or "
                "shared=True."
            )
        if layout.log_costs and layout.costs is not None and (free := self.markets.rows.prices[0] <= 0).any():
            raise DataError(f"log_costs=True needs positive prices, but they are not in {self.data.locate(free)}.")
