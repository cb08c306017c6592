"""The steps of a fit that the kinds of forest share: reading the table, helper forests, and growing."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy.optimize import isotonic_regression

from structural.errors import DataError, require_count
from structural.forests import averaging
from structural.forests.averaging import Averager
from structural.forests.fits import ForestFit, require_determined
from structural.forests.grove import Grove, Query, router
from structural.forests.growing import LEAF
from structural.forests.ranks import Rows, require_features
from structural.forests.regression import LocalRegression
from structural.forests.rules import Rule
from structural.forests.settings import Forest, stream
from structural.forests.trend import linear_trend
from structural.forests.tuning import Tuner
from structural.results.result import Finding
from structural.tables import logs
from structural.tables.columns import column_names
from structural.tables.frames import as_frame
from structural.tables.sample import Sample, read_sample
from structural.tables.treatment import Treatment

Fit = TypeVar("Fit", bound=ForestFit)
_FEWEST_CLUSTERS, _FEW_CLUSTERS, _FEW_TREES = 6, 30, 100
_SPLIT_TREES, _ROWS_PER_BIN = 1000, 20
_ROUGH_EXCESS = 100  # the most that a rough effect's variance may be, as a multiple of the outcome's


@dataclass(frozen=True, eq=False)
class Training:
    model: Forest
    sample: Sample
    rows: Rows
    seed: int
    progress: bool
    table_order: tuple[str, ...] = ()
    warns: bool = True

    @classmethod
    def of(
        cls,
        model: Forest,
        data: Any,
        seed: int,
        progress: bool,
        outcome: Any,
        covariates: Any,
        cluster: Any,
        weight: Any,
        **roles: Any,
    ) -> "Training":
        require_count("seed", seed, 0)
        frame, roles = as_frame(data), roles | {"cluster": cluster, "weight": weight}
        roles["covariates"] = column_names(frame, covariates, "covariates")
        require_features(len(roles["covariates"]))
        sample = read_sample(frame, outcome=outcome, missing="keep", **roles)
        if sample.treatment is not None and logs.is_bandit_log(frame):
            raise DataError(
                "These rows are a bandit's log, on which a forest's intervals would be too narrow. Use policy.learn, "
                "policy.evaluate or causal.aipw, which weight it adaptively."
            )
        if sample.clusters is not None and (count := sample.clusters.max() + 1) < _FEWEST_CLUSTERS:
            raise DataError(
                f"Column {cluster!r} has {count} clusters, and a forest needs {_FEWEST_CLUSTERS} to take honest "
                "subsamples of them. Use finer clusters; or, if they are just groups, make the column a covariate."
            )
        table_order = tuple(name for name in frame.columns if name in sample.covariates.names)
        return cls(model, sample, Rows.of(sample), int(seed), progress, table_order)

    def label(self, words: str) -> str | None:
        return words if self.progress else None

    @property
    def helper(self) -> Forest:
        """The settings of a forest for a nuisance: a quarter of the trees, and leaves of the usual size at most."""
        return Forest(max(50, self.model.trees // 4), min_leaf=min(self.model.min_leaf, Forest.min_leaf))

    def prepare(self, helped: list[np.ndarray], regression: LocalRegression) -> None:
        """Compile for the helpers and the forest side by side. Only the arrays' shapes are read."""
        self.model.require_rows(self.rows, regression.treated)
        helpers = [(self.helper, LocalRegression.of_means(self.sample.weights, values)) for values in helped]
        averaging.prepare(self.rows, [*helpers, (self.model, regression)], intervals=True)

    def out_of_bag(self, regression: LocalRegression, purpose: str, min_leaf: int | None = None) -> np.ndarray:
        """A helper forest's estimates for the training rows, each from trees that never saw its cluster."""
        label = self.label(purpose.capitalize())
        helper = dataclasses.replace(self.helper, min_leaf=min_leaf or self.helper.min_leaf)
        averager = Averager.grow(helper, self.rows, regression, stream(self.seed, purpose), label, bag_size=1)
        estimate = averager.predict(Query.out_of_bag(self.rows), intervals=False, description=label).estimate
        require_determined(self.sample.index, estimate)
        return estimate

    def expected(self, values: np.ndarray, purpose: str) -> np.ndarray:
        """The mean of `values` given the covariates: a forest, blended by out-of-bag loss with a linear trend plus a
        forest of what that leaves."""
        plain, weights = self._means(values, purpose)[:, 0], self.sample.weights
        if (trend := linear_trend(self.sample, self.rows, values)) is None:
            return plain
        gap = trend + self._means(values - trend, f"{purpose}, less its trend")[:, 0] - plain
        # Rounded, so that the order of the rows in these sums cannot change the forest that follows.
        share = round(float((weights * gap) @ (values - plain) / ((weights * gap) @ gap or 1.0)), 3)
        return plain + np.clip(share, 0, 1) * gap

    def expected_outcome(self, doses: np.ndarray, expected_doses: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The mean outcome given the covariates, learned with rough `effects` (one set, or one a row) taken out.

        They are put back at the expected doses. An error in those then moves both residuals alike. Otherwise it acts
        as measurement error in the treatment, and pulls every effect towards zero in proportion to its size.
        """
        usual = np.average(doses[self.rows.order], axis=0, weights=self.sample.weights[self.rows.order])
        untreated = self.expected(self.sample.outcome - np.sum(effects * (doses - usual), axis=1), "outcome")
        return untreated + np.sum(effects * (expected_doses - usual), axis=1)

    def rough_effects(self, doses: np.ndarray, instruments: np.ndarray) -> np.ndarray:
        """Constant effects, from residualised instruments alone. Zeros if those are too weak to give a sane answer."""
        order = self.rows.order
        weights, columns = self.sample.weights[order], np.c_[self.sample.outcome, doses][order]
        columns -= np.average(columns, axis=0, weights=weights)
        products = (instruments[order].T * weights) @ columns
        effects = np.linalg.lstsq(products[:, 1:], products[:, 0])[0]
        return effects * (weights @ (columns[:, 1:] @ effects) ** 2 <= _ROUGH_EXCESS * weights @ columns[:, 0] ** 2)

    def expected_treatment(self, treatment: Treatment, purpose: str) -> np.ndarray:
        """Rows by effects. Chances come from a forest alone, which keeps them between 0 and 1."""
        if treatment.arms is None:
            return self.expected(treatment.values, purpose)[:, None]
        return self._means(treatment.indicators[:, 1:], purpose)

    def _means(self, values: np.ndarray, purpose: str) -> np.ndarray:
        return self.out_of_bag(LocalRegression.of_means(self.sample.weights, values), purpose)

    def variance(self, residuals: np.ndarray) -> np.ndarray:
        """Their variance given the covariates. It is a divisor, so it comes from large leaves, which make it steady."""
        min_leaf = max(self.helper.min_leaf, int(np.sqrt(self.rows.weighted) / 3))
        regression = LocalRegression.of_means(self.sample.weights, residuals**2)
        return _sharpened(self.out_of_bag(regression, "variance", min_leaf)[:, 0], residuals**2, self.sample.weights)

    def split(self, share: float) -> tuple["Training", np.ndarray]:
        """A training that gives no weight to this random share of the clusters, with fewer trees; and those rows."""
        units = self.rows.in_table_order(self.rows.clusters)
        places = np.random.default_rng(stream(self.seed, "held out")).permutation(units.max() + 1)
        held_out = places[units] < share * len(places)
        sample = dataclasses.replace(self.sample, weights=np.where(held_out, 0.0, self.sample.weights))
        model = dataclasses.replace(self.model, trees=min(self.model.trees, _SPLIT_TREES))
        return dataclasses.replace(self, model=model, sample=sample, rows=Rows.of(sample), warns=False), held_out

    def averaged(self, kind: type[Fit], regression: LocalRegression, tune: bool, *findings: Finding, **own: Any) -> Fit:
        """A fit that predicts from leaf averages. `own` are the fields that only its kind has."""
        model = self.model
        if tune:
            model, finding = Tuner(self.rows, regression, self.sample.clusters, self.seed).best(model, self.progress)
            findings += (finding,)
        averager = Averager.grow(model, self.rows, regression, stream(self.seed, "forest"), self.label("Growing"))
        estimate, std_error, _ = averager.predict(Query.out_of_bag(self.rows), description=self.label("Out of bag"))
        require_determined(self.sample.index, estimate, std_error)
        fit = self._finished(kind, model, averager.grove, findings, out_of_bag=(estimate, std_error), **own)
        return fit.knowing(_averager=averager)

    def weighted(self, kind: type[Fit], rule: Rule, values: np.ndarray, /, **own: Any) -> Fit:
        """A fit that predicts from the weights on its training rows. `rule` reads `values`."""
        self.model.require_rows(self.rows, treated=False)
        columns = np.column_stack([self.sample.weights, values])
        self.model.prepare(self.rows, rule, columns.shape[1])
        router(self.rows)
        grove = self.model.grow(self.rows, rule, columns, stream(self.seed, "forest"), self.label("Growing"))
        return self._finished(kind, self.model, grove, (), **own)

    def _finished(self, kind: type[Fit], model: Forest, grove: Grove, findings: tuple[Finding, ...], **own: Any) -> Fit:
        shared: dict[str, Any] = {
            "sample": self.sample,
            "seed": self.seed,
            "table_order": self.table_order,
            "progress": self.progress,
        }
        fit = kind(model=model, trees=grove.trees, findings=(*findings, *self._findings(grove)), **shared, **own)
        if self.warns:
            fit.warn_of_problems()
        return fit.knowing(_grove=grove)

    def _findings(self, grove: Grove) -> list[Finding]:
        leaves = np.count_nonzero(grove.trees.nodes == LEAF) / len(grove.trees)
        findings = [Finding(f"The trees have {leaves:,.1f} leaves on average.")]
        if np.mean(grove.trees.sizes == 1) > 0.9:
            words = "Almost no tree could split, so every row gets much the same estimate. Lower min_leaf=, "
            findings.append(Finding(words + "or check that the outcome and the covariates vary.", problem=True))
        if len(grove.trees) < _FEW_TREES:
            findings.append(Finding("With so few trees, each row's interval is wide and noisy. Grow 2,000 for them."))
        if self.sample.clusters is not None and (count := int(self.sample.clusters.max()) + 1) < _FEW_CLUSTERS:
            words = f"With only {count} clusters, each row's interval is too narrow. Collect {_FEW_CLUSTERS} or more."
            findings.append(Finding(words, problem=True))
        return findings


def _sharpened(variance: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A forest blurs a jump in the variance, but keeps the rows in order. An isotonic regression restores the jump.

    That regression is too low at its lower end, so the lowest tenth is never put below the forest's own estimate.
    """
    ordered = np.sort(variance[weights > 0])
    bins = np.searchsorted(np.unique(ordered[::_ROWS_PER_BIN])[1:], variance, "right")
    mass = np.bincount(bins, weights)
    steps = isotonic_regression(np.bincount(bins, weights * squares) / mass, weights=mass).x
    return np.maximum(steps[bins], np.minimum(variance, ordered[len(ordered) // 10]))


def out_of_bag_means(
    sample: Sample,
    target: np.ndarray,
    among: np.ndarray | None = None,
    *,
    trees: int = 500,
    seed: int = 0,
    progress: bool = True,
) -> np.ndarray:
    """A regression forest as a nuisance learner: the mean of `target` given each row's covariates.

    The forest learns from the rows `among`, with the sample's weights. Every row is predicted, by trees that never
    saw its cluster. `target` has a value for each row, or several; the result has its shape.
    """
    sample = dataclasses.replace(sample, weights=sample.weights if among is None else sample.weights * among)
    training = Training(Forest(4 * trees), sample, Rows.of(sample), seed, progress)
    regression = LocalRegression.of_means(sample.weights, np.where(sample.weights > 0, target.T, 0.0).T)
    training.helper.require_rows(training.rows, regression.treated)
    averaging.prepare(training.rows, [(training.helper, regression)], intervals=False)
    return training.out_of_bag(regression, "nuisance").reshape(target.shape)
