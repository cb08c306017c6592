"""Which rows are held out together."""

import numpy as np
import pandas as pd

from structural.causal.labels import for_learning
from structural.errors import DataError
from structural.tables.columns import column_names, read_clusters
from structural.tables.sample import Sample


def content_order(sample: Sample) -> np.ndarray:
    """An order of the rows that depends on what they hold, so that shuffling the table changes no answer."""
    """An order of the rows that their order in the table, and units, do not change. Labels only break ties."""
    columns = [sample.outcome, *sample.features.T, *(instrument.values for instrument in sample.instruments)]
    mix = np.random.default_rng(0).uniform(1, 2, len(columns))
    labelled = [1 + place for place, name in enumerate(sample.covariates.names) if name in sample.covariates.levels]
    mix[labelled] = 0.0
    key = sum(factor / (np.ptp(column) or 1.0) * column for factor, column in zip(mix, columns, strict=True))
    treatment = [] if sample.treatment is None else [sample.treatment.values]
    return np.lexsort((*(columns[place] for place in labelled), sample.weights, *treatment, key))


def deal(sample: Sample, count: int, generator: np.random.Generator, strata: np.ndarray | None = None) -> np.ndarray:
    """Each row's fold. A cluster stays whole, and each stratum is spread evenly."""
    sample = for_learning(sample)
    strata = np.zeros(len(sample)) if strata is None else strata
    if sample.clusters is None:
        units, order = np.arange(len(sample)), content_order(sample)
    else:
        units, order = sample.clusters, pd.unique(sample.clusters[content_order(sample)])
        strata = np.bincount(units, strata) / np.bincount(units)
    if len(order) < count:
        raise DataError(
            f"There are only {len(order)} {'rows' if sample.clusters is None else 'clusters'} for {count} folds."
        )
    order = generator.permutation(order)
    folds = np.empty(len(order), int)
    folds[order[np.argsort(strata[order], kind="stable")]] = np.arange(len(order)) % count
    return folds[units]


def given_folds(frame: pd.DataFrame, column: str, clusters: np.ndarray | None) -> np.ndarray:
    folds = read_clusters(frame, column_names(frame, column, "folds")[0]).astype(int)
    if clusters is not None and len(np.unique(np.c_[clusters, folds], axis=0)) > clusters.max() + 1:
        raise DataError(f"Column {column!r} puts rows of one cluster in different folds. Keep each cluster whole.")
    return folds
