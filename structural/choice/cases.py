"""Cases as arrays, and the probability of each choice.

A case's items fill slots, the chosen one first, so the arrays are as wide as the largest choice set rather than
the whole catalogue. Only differences in utility matter, so features are stored relative to the first slot.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from structural.choice.data import ChoiceData
from structural.choice.design import Design, Features
from structural.choice.layout import Layout, Parameters
from structural.demand.kernels import Choices, logit, nested_logit
from structural.numerics.memory import require_memory
from structural.numerics.threads import map_threads

# Small enough that a block's derivatives stay in the processor's cache.
_BLOCK_FLOATS = 2**19


class Cases(NamedTuple):
    """A block of cases. Cases that only pad the block have one slot and no weight."""

    differences: Any  # [item term, slot after the first, case]
    case_values: Any  # [case term, case]
    item: Any  # [slot, case]
    available: Any  # [slot, case]
    weight: Any  # [case]


def case_blocks(
    design: Design, data: ChoiceData, features: Features, weights: np.ndarray | None, *, whole: bool
) -> tuple[list[Cases], list[int]]:
    """Equally shaped blocks on the device, and the number of real cases in each."""
    sizes, terms = np.diff(data.starts), design.all_item_terms
    total, slots = sizes.size, max(int(sizes.max()), 2)
    what = f"The design of {total:,} cases, {slots:,} items and {len(terms):,} item terms"
    require_memory((4 if whole else 1) * total * slots * (len(terms) + 1), what, "Use fewer terms or fewer cases.")
    parameters = len(terms) + len(design.case_terms) * len(design.items)
    count = 1 if whole else min(total, -(-total * slots * max(len(terms), min(parameters, 32)) // _BLOCK_FLOATS))
    length = -(-total // count)
    positions, case_values = design.item_positions(data), design.case_values(design.case_terms, data, features)
    slot = np.arange(slots)[:, None]

    def build(begin: int) -> Cases:
        real = np.arange(begin, begin + length) < total
        case = np.minimum(np.arange(begin, begin + length), total - 1)
        rows = slice(data.starts[begin], data.starts[case[-1] + 1])
        first = data.starts[case] - rows.start
        chosen = first if data.chosen_rows is None else data.chosen_rows[case] - rows.start
        available = slot < np.where(real, sizes[case], 1)
        others = first + slot - 1
        row = np.where(available & (slot > 0), others + (others >= chosen), chosen)
        differences = np.empty((len(terms), slots - 1, length))
        for index, term in enumerate(terms):
            values = design.row_values(term, data, features, rows)[row]
            np.subtract(values[1:], values[0], out=differences[index])
        weight = real * (1.0 if weights is None else weights[case])
        item = positions[rows][row].astype(np.int16 if len(design.items) < 2**15 else np.int32)
        return jax.device_put(Cases(differences, case_values[:, case], item, available, weight))

    begins = range(0, total, length)
    return map_threads(build, begins), [min(length, total - begin) for begin in begins]


def column_differences(layout: Layout, cases: Cases, column: int) -> Any:
    """`[slot after the first, case]`: what one coefficient multiplies. Works in NumPy and in JAX."""
    if column < layout.item_terms:
        return cases.differences[column]
    term, item = layout.case_term_of(column)
    values = (cases.item == item) * cases.case_values[term]
    return values[1:] - values[0]


def case_choices(
    layout: Layout, parameters: Parameters, cases: Cases, tastes: Float[Array, "taste case"] | None = None
) -> Choices:
    """Choice among each case's slots. `tastes` are the random coefficients of whoever is choosing."""
    shared = parameters if tastes is None else layout.without_tastes(parameters)
    utility = jnp.tensordot(shared[: layout.item_terms], cases.differences, 1)
    if tastes is not None:
        for column, taste in zip(layout.random.columns, tastes, strict=True):
            utility = utility + column_differences(layout, cases, column) * taste
    utility = jnp.concatenate([jnp.zeros_like(utility[:1]), utility])
    if layout.case_terms:
        by_slot = layout.by_item(shared).at[:, cases.item].get(mode="promise_in_bounds", wrap_negative_indices=False)
        utility = utility + (by_slot * cases.case_values[:, None]).sum(axis=0)
    if layout.nests is None:
        return logit(utility, cases.available)
    nest = jnp.asarray(layout.nests.nest_of_item)[cases.item]
    return nested_logit(utility, cases.available, nest, layout.dissimilarities(parameters))


@dataclass(frozen=True)
class CaseLikelihood:
    """Each case's weighted log-likelihood under fixed coefficients."""

    layout: Layout

    def __call__(self, parameters: Parameters, cases: Cases) -> Float[Array, " case"]:
        return cases.weight * case_choices(self.layout, parameters, cases).log_probabilities[0]
