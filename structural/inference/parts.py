"""Whether a user's NumPyro model can be fitted to parts of its data, by adding up what each process finds.

It can if each observed site is either a sum over rows or free of them, and nothing else depends on the rows. That is
checked, not assumed: the model is run on a few rows of the first part, on a few of the last, and on both together.
Each process also runs it on its even rows, its odd rows and all of them, which shows rows that interact in groups.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from structural.distributed.calls import in_parts, of_parts, require_same
from structural.distributed.fingerprints import fingerprint
from structural.distributed.messages import process_count
from structural.distributed.pooling import require_other_rows
from structural.errors import DataError, listing
from structural.inference.binding import bind
from structural.inference.program import Program
from structural.numerics.compilation import compiled
from structural.results.result import Finding

_ROWS = 32
_REMEDY = (
    "With data in parts, each row's likelihood may depend only on that row and the unknowns, and the unknowns must be "
    "the same in every process. Take the number of rows from an array of the data, number users and groups across all "
    "the parts, and centre or scale columns before the model."
)


def require_summable(method: str) -> None:
    if method == "mcmc" and in_parts():
        raise DataError(
            "The processes hold different data, and MCMC cannot combine parts. Use method='mle' or 'svi'; or give "
            "each process the whole data, and they will share the chains."
        )


def parts_findings() -> list[Finding]:
    return [Finding(f"The data were in {process_count()} parts. This fit holds the rows of one.")] * in_parts()


def common_sites(function: Callable[..., Any], data: Any, program: Program, arrays: list[Any]) -> tuple[str, ...]:
    """The observed sites that are free of the rows, such as a penalty, and so must be counted once."""
    require_same(program.sites, "the shapes of the unknowns", _REMEDY)
    try:
        *trials, even, odd = (bind(function, rows) for rows in _trial_data(data))
    except DataError:
        raise
    except (TypeError, ValueError, AssertionError, LookupError) as error:
        raise DataError(f"The model cannot be run on some of the rows ({error}). {_REMEDY}") from error
    if any(trial.sites != program.sites for trial, _ in trials):
        raise DataError(f"The model has an unknown for each row. {_REMEDY}")
    vector, found = _finite_terms(trials)
    (values, prior, first), (*rest, last), (*both, joint) = found
    reported, observed = _reads_rows(vector, trials[2], trials[0][1])
    if not all(_close(found, theirs) for theirs in of_parts(found)):
        raise DataError(f"The model reads values that differ between processes from outside its data. {_REMEDY}")
    if moving := [name for name in values if reported[name] or not _close(values[name], both[0][name])]:
        raise DataError(f"{listing(moving)} depends on the rows, so no part can report it. Remove it. {_REMEDY}")
    if not all(_close(prior, other[1]) for other in (rest, both)):
        raise DataError(f"The priors depend on the rows. {_REMEDY}")
    common = tuple(name for name in joint if not observed[name] and _close(first[name], joint[name]))
    summed = [name for name in joint if name not in common]
    halves = [compiled(_terms, own, vector, rows)(vector, rows)[2] for own, rows in (even, odd, (program, arrays))]
    sums = [jax.tree.map(lambda terms: np.asarray(terms).sum(), trio) for trio in ([first, last, joint], halves)]
    if tangled := [name for name in summed if not all(_close(a[name] + b[name], c[name]) for a, b, c in sums)]:
        raise DataError(f"The likelihood of {listing(tangled)} is not a sum over the rows. {_REMEDY}")
    _require_other_observations(program, arrays, summed)
    return common


def _trial_data(data: Any) -> list[Any]:
    """The data with a few rows of the first part, a few of the last, and both; then this part's two halves."""
    require_same(str(jax.tree.structure(data)), "the names in the data", "Give every part the same columns.")
    paths, leaves = zip(*jax.tree.leaves_with_path(data), strict=True)
    differs = [len(set(prints)) > 1 for prints in zip(*of_parts(list(map(fingerprint, leaves))), strict=True)]
    lengths = [len(leaf) if np.ndim(leaf) else leaf if type(leaf) is int else None for leaf in leaves]
    rows = next((n for n, leaf, own in zip(lengths, leaves, differs, strict=True) if own and np.ndim(leaf)), -1)
    counts_rows = np.all(of_parts([length == rows for length in lengths]), axis=0)
    if stray := [jax.tree_util.keystr(paths[at], simple=True) for at in np.flatnonzero(differs & ~counts_rows)]:
        raise DataError(
            f"{listing(stray)} in the data differs between processes, but has not the rows of their other arrays. "
            "Only arrays with one row per observation may differ: give every process the rest whole."
        )

    def head(leaf: np.ndarray) -> np.ndarray:
        return leaf[: _ROWS + 1].astype(str if leaf.dtype.kind == "O" else leaf.dtype)

    arrays = [at for at in np.flatnonzero(counts_rows) if np.ndim(leaves[at])]
    table = pd.concat([pd.DataFrame(leaves[at].reshape(rows, -1)) for at in arrays], axis=1, ignore_index=True)
    require_other_rows(table, "Give each its own rows, or all of them the same data in the same order.")
    heads = of_parts([head(leaves[at]) for at in arrays])
    first, last = [own[:_ROWS] for own in heads[0]], heads[-1]

    def holding(columns: list[np.ndarray]) -> Any:
        own = dict.fromkeys(np.flatnonzero(counts_rows), len(columns[0])) | dict(zip(arrays, columns, strict=True))
        return jax.tree.unflatten(jax.tree.structure(data), [own.get(at, leaf) for at, leaf in enumerate(leaves)])

    both = [np.concatenate(pair) for pair in zip(first, last, strict=True)]
    return list(map(holding, [first, last, both, *([leaves[at][start::2] for at in arrays] for start in (0, 1))]))


def _reads_rows(vector: np.ndarray, trial: tuple[Program, list[Any]], shorter: list[Any]) -> tuple[Any, Any]:
    """Whether each reported site, and each observed one, is computed from a row. Its value may not show it."""
    traced, shapes = jax.make_jaxpr(lambda *inputs: _terms(trial[0], *inputs)[::2], return_shape=True)(vector, trial[1])
    inputs = zip(traced.jaxpr.invars[1:], shorter, strict=True)
    reached = {id(variable) for variable, array in inputs if np.shape(variable.aval) != array.shape}
    for equation in traced.jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return jax.tree.unflatten(jax.tree.structure(shapes), [id(output) in reached for output in traced.jaxpr.outvars])


def _terms(program: Program, vector: Any, arrays: list[Any]) -> tuple[Any, Any, Any]:
    values = program.constrain(vector, arrays)
    pointwise = program.pointwise(values, arrays)
    return values, program.log_density(vector, arrays) - sum(terms.sum() for terms in pointwise.values()), pointwise


def _finite_terms(trials: list[tuple[Program, list[Any]]]) -> tuple[np.ndarray, list[Any]]:
    """A point where no trial's density is infinite, and the `_terms` of each there."""
    rng, size = np.random.default_rng(0), trials[0][0].size
    programs = [(compiled(_terms, program, np.zeros(size), arrays, scalar=True), arrays) for program, arrays in trials]
    for radius in np.tile([0.1, 1.0, 0.01, 5.0], 25):
        vector = rng.uniform(-radius, radius, size)
        found = [jax.tree.map(np.asarray, terms(vector, arrays)) for terms, arrays in programs]
        if all(np.isfinite(prior) for _, prior, _ in found):
            return vector, found
    raise DataError("The model's density is not finite on the first rows of the parts. Look for missing values there.")


def _close(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-9, 1e-7, equal_nan=True) for a, b in pairs)


def _observed(program: Program, vector: Any, arrays: list[Any]) -> dict[str, Any]:
    sites = program.observed_sites(program.constrain(vector, arrays), arrays)
    return {name: site["value"] for name, site in sites.items()}


def _require_other_observations(program: Program, arrays: list[Any], summed: list[str]) -> None:
    """Whole data with a column that each process made for itself would otherwise be counted once for each."""
    vector = np.zeros(program.size)
    observed = compiled(_observed, program, vector, arrays, scalar=True)(vector, arrays)
    varying = [np.asarray(observed[name]) for name in summed if np.unique(observed[name]).size > 1]
    prints = of_parts(fingerprint(varying) if varying else None)
    if not summed or len(set(filter(None, prints))) < len(list(filter(None, prints))):
        raise DataError(
            "Several processes hold the same observations, though their data differ. Give each its own rows, or all "
            "of them the same data."
        )
