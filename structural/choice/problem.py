"""A specification applied to some data: the arrays that each method needs, built when first asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from structural.choice.cases import Cases, case_blocks
from structural.choice.data import ChoiceData
from structural.choice.design import Features
from structural.choice.identification import check_identification
from structural.choice.panels import Strips, cut_strips
from structural.choice.priors import Priors, build_priors
from structural.choice.specification import Specification
from structural.distributed.calls import of_parts, total
from structural.errors import DataError, listing


@dataclass(frozen=True, eq=False)
class Problem:
    """With `blocked`, the cases are cut into blocks for threads; otherwise they are one block, for NumPyro.

    The likelihood's units are users if tastes are random, and cases otherwise. If the data are one part of many,
    `places` are those of its users among all.
    """

    specification: Specification
    data: ChoiceData
    blocked: bool = False
    places: np.ndarray | None = None

    @cached_property
    def features(self) -> Features:
        return self.specification.design.features(self.data)

    @cached_property
    def blocks(self) -> tuple[list[Cases], list[int]]:
        weights = None if self.data.weights is None else self.data.weights / self.weight_scale
        whole = not self.blocked or self.specification.layout.tastes is not None
        return case_blocks(self.specification.design, self.data, self.features, weights, whole=whole)

    @property
    def cases(self) -> Cases:
        (cases,) = self.blocks[0]
        return cases

    @cached_property
    def user_of_case(self) -> np.ndarray:
        """Without a panel, each case is a user of its own."""
        return np.arange(len(self.data.cases)) if self.data.user_of_case is None else self.data.user_of_case

    @cached_property
    def user_places(self) -> np.ndarray:
        return np.arange(self.user_of_case.max() + 1) if self.places is None else self.places

    @cached_property
    def strips(self) -> Strips:
        return cut_strips(self.specification.layout, self.cases, self.user_of_case)

    @cached_property
    def demographics(self) -> np.ndarray:
        """`[term, user]`."""
        design = self.specification.design
        by_case = design.case_values(design.demographic_terms, self.data, self.features)
        remedy = "Tastes are fixed for a user, so give each user one value, or put the interaction in the formula."
        pairs = zip(design.demographic_terms, by_case, strict=True)
        by_user = [self.per_user(values, f"The demographic {term.name!r}", remedy) for term, values in pairs]
        return np.reshape(by_user, (len(by_user), self.user_of_case.max() + 1))

    @cached_property
    def unit_weights(self) -> np.ndarray | None:
        if self.data.weights is None or self.specification.layout.tastes is None:
            return self.data.weights
        remedy = "A mixed logit weights each user's whole history, so give each user one weight."
        return self.per_user(self.data.weights, "The weight", remedy)

    @cached_property
    def weight_scale(self) -> float:
        """What the weights are divided by.

        Sampling weights are scaled to sum to Kish's effective sample size: taken at face value, weights that
        expand a survey to a population would make the posterior absurdly narrow.
        """
        weights = self.unit_weights
        if weights is None or self.data.weights_are_counts:
            return 1.0
        return float(np.divide(*total((weights @ weights, weights.sum()))))

    @property
    def scaled_weights(self) -> np.ndarray | None:
        return None if self.unit_weights is None else self.unit_weights / self.weight_scale

    def per_user(self, values: np.ndarray, what: str, remedy: str) -> np.ndarray:
        by_user = np.empty(self.user_of_case.max() + 1, values.dtype)
        by_user[self.user_of_case] = values
        if (differs := by_user[self.user_of_case] != values).any():
            assert self.data.users is not None
            users = self.data.users[np.unique(self.user_of_case[differs])]
            raise DataError(
                f"{what} changes between the choices of {len(users):,} of {by_user.size:,} users "
                f"({users.name} = {listing(users)}). {remedy}"
            )
        return by_user

    def checked_spread(self, *, has_priors: bool) -> np.ndarray:
        """Refuse a model that the data cannot identify; return the within-case spread of each variable."""
        if terms := self.specification.design.demographic_terms:
            extremes = np.concatenate(of_parts([self.demographics.min(axis=1), self.demographics.max(axis=1)]))
            if flat := [term.name for term, ends in zip(terms, extremes.T, strict=True) if not np.ptp(ends)]:
                raise DataError(f"The demographic {listing(flat)} is the same for every user. Remove it.")
        return check_identification(self.specification, self.blocks[0], has_priors=has_priors)

    def priors(self, replaced: Mapping[str, Any], spread: np.ndarray) -> Priors:
        case_values = np.asarray(self.cases.case_values)
        return build_priors(self.specification, replaced, spread, case_values, self.demographics)
