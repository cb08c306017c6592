"""Checks, before anything compiles, that the data can tell the coefficients apart."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from structural.choice.cases import Cases
from structural.choice.specification import Specification
from structural.distributed.calls import total
from structural.distributed.pooling import anywhere
from structural.errors import DataError, listing
from structural.numerics.linear import dependent_columns
from structural.numerics.memory import require_memory


def check_identification(specification: Specification, blocks: Sequence[Cases], *, has_priors: bool) -> np.ndarray:
    """Refuse constant, collinear and (without priors) perfectly predicting terms.

    Returns the typical spread of each coefficient's variable within a case. Blocks are read only until they
    settle the matter, which on large data the first one usually does.
    """
    layout, design = specification.layout, specification.design
    size = layout.coefficients
    require_memory(20 * size**2, f"A model with {size:,} coefficients", "Drop the item intercepts with '| 0'.")
    checked = ~layout.held[:size]
    gram, pairs = np.zeros((size, size)), 0
    favours, disfavours = np.zeros((2, size), bool)
    for number, block in enumerate(blocks):
        dense, by_item = _differences(specification, Cases(*map(np.asarray, block)))
        crossed = by_item.T @ dense.T
        gram += np.block([[dense @ dense.T, crossed.T], [crossed, (by_item.T @ by_item).toarray()]])
        pairs += dense.shape[1]
        favours |= np.append((dense < 0).any(axis=1), (by_item < 0).sum(axis=0) > 0)
        disfavours |= np.append((dense > 0).any(axis=1), (by_item > 0).sum(axis=0) > 0)
        worth_a_look = number & (number + 1) == 0 and (favours & disfavours)[checked].all()
        if worth_a_look and not dependent_columns(gram[np.ix_(checked, checked)], 1e-8).size:
            break
    (gram, pairs), (favours, disfavours) = total((gram, pairs)), anywhere([favours, disfavours])

    names = np.array(design.coefficient_names)
    if (constant := checked & (np.diag(gram) == 0)).any():
        raise DataError(
            f"{listing(names[constant])} never differs between the items of a case, so it cannot affect the choice. "
            "Remove it; or, if it describes the case, put it after the bar, as in 'price | income'."
        )
    if (collinear := dependent_columns(gram[np.ix_(checked, checked)])).size:
        raise DataError(
            f"{listing(names[checked][collinear], 10)} are collinear: within each case, one is a combination of the "
            "others. Remove one. A feature that never changes for an item is absorbed by the item intercepts, "
            "which '| 0' drops."
        )
    if not has_priors:
        _refuse_separation(specification, blocks, names[checked & ~(favours & disfavours)])
    return np.sqrt(np.maximum(np.diag(gram), 1e-300) / (2 * pairs))


def _differences(specification: Specification, cases: Cases) -> tuple[np.ndarray, sparse.csc_array]:
    """Each rejected item minus the chosen one: `[item term, pair]`, and sparse `[pair, case coefficient]`."""
    layout = specification.layout
    slot, case = np.nonzero(cases.available[1:] & (cases.weight > 0))
    items = sparse.eye_array(layout.items, format="csr")[:, np.delete(np.arange(layout.items), layout.base)]
    parts = [sparse.csc_array((case.size, 0))]
    if layout.case_terms:
        contrast = items[cases.item[slot + 1, case]] - items[cases.item[0, case]]
        parts += [contrast.multiply(values[case, None]) for values in cases.case_values]
    return cases.differences[:, slot, case], sparse.hstack(parts, format="csc")


def _refuse_separation(specification: Specification, blocks: Sequence[Cases], one_sided: np.ndarray) -> None:
    remedy = "fit with method='mcmc' or method='svi', whose priors keep the estimates finite."
    design = specification.design
    if design.case_terms and design.case_terms[0].name == "intercept":
        chosen = np.concatenate([np.asarray(block.item)[0, np.asarray(block.weight) > 0] for block in blocks])
        is_chosen = anywhere(np.bincount(chosen, minlength=len(design.items)))
        if unchosen := [design.items[index] for index in np.flatnonzero(~is_chosen)]:
            raise DataError(
                f"{listing(unchosen)} is never chosen, so the item intercepts have no finite estimate. "
                f"Drop its rows, or {remedy}"
            )
    if one_sided.size:
        raise DataError(
            f"{listing(one_sided)} predicts the choice perfectly wherever it differs between items, so its "
            f"maximum-likelihood coefficient is infinite. Remove it, or {remedy}"
        )
