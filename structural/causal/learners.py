"""Predictions of one column from the covariates, each made without the row's own data."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from structural.causal.expansion import Expansion
from structural.causal.labels import for_learning, with_label_means, without_labels
from structural.errors import DataError, listing, require_one_of, show
from structural.forests.training import out_of_bag_means
from structural.numerics.cross_fitted import FoldFits, fit_folds
from structural.numerics.memory import require_memory
from structural.results.result import Finding
from structural.scores import require_variation
from structural.tables.sample import Sample
from structural.tables.treatment import Treatment


class _Recipe(NamedTuple):
    """A regression, and then a forest of what it leaves if there are `rows_for_trees`.

    Attributes:
        regresses: Whether the regression takes the covariates, or only a hint.
        expands: Whether splines and products join the covariates.
    """

    regresses: bool = True
    expands: bool = False
    lasso: bool = False
    trees: int = 0
    rows_for_trees: int = 0


_RECIPES = {
    "auto": _Recipe(expands=True, lasso=True, trees=100, rows_for_trees=100),
    "forest": _Recipe(regresses=False, expands=True, trees=500),
    "lasso": _Recipe(lasso=True),
    "linear": _Recipe(),
    "logit": _Recipe(),
}
LEARNERS = tuple(_RECIPES)
_NEVER = 1e-12
_NO_VARIATION, _LITTLE_VARIATION = 0.002, 0.05
_SHRINKING = tuple(name for name, recipe in _RECIPES.items() if recipe.lasso or recipe.trees)


def require_learner(argument: str, learner: Any) -> None:
    if isinstance(learner, str):
        require_one_of(argument, learner, LEARNERS)
    elif isinstance(learner, type) or not hasattr(learner, "fit") or not hasattr(learner, "get_params"):
        raise DataError(f"{argument}= takes one of {listing(LEARNERS)}, or an instance of a scikit-learn estimator.")


def learner_name(learner: Any) -> str:
    return learner if isinstance(learner, str) else type(learner).__name__


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def indicator_matrix(sample: Sample) -> tuple[np.ndarray, list[str]]:
    """The covariates, with categorical ones written out."""
    width = len(sample.covariates.names) + sum(map(len, sample.covariates.levels.values()))
    remedy = "Group the rare labels of categorical covariates."
    require_memory(4 * len(sample) * width, f"{width:,} columns of {len(sample):,} rows", remedy)
    if not sample.covariates.levels:
        return sample.features, list(sample.covariates.names)
    return sample.covariates.indicators(sample.features)


def check_shock(name: str, values: np.ndarray, shock: np.ndarray) -> Finding:
    """Whether the covariates leave enough of a column. Prices differ mostly between products, so a dose needs less."""
    share = float(np.min(shock.var(axis=0) / values.var(axis=0)))
    if is_binary(values) or share < _NO_VARIATION:
        require_variation(values.reshape(len(values), -1), (values - shock).reshape(len(values), -1), repr(name))
    words = f"The covariates leave {100 * share:.2g}% of the variance of {name!r}."
    if share >= _LITTLE_VARIATION:
        return Finding(words)
    return Finding(
        f"{words} If a rule of theirs sets it, that is only the model's error, and no effect is identified.", True
    )


@dataclass(frozen=True, eq=False)
class CrossFitter:
    """One sample and one split of it."""

    sample: Sample
    folds: np.ndarray
    seed: int
    progress: bool = False

    @cached_property
    def matrix(self) -> np.ndarray:
        return indicator_matrix(self.sample)[0]

    @cached_property
    def _expansion(self) -> Expansion:
        return Expansion(self.matrix)

    @cached_property
    def _learning_sample(self) -> Sample:
        return for_learning(self.sample)

    def predict(
        self, learner: Any, target: np.ndarray, among: np.ndarray | None = None, hint: np.ndarray | None = None
    ) -> np.ndarray:
        """The target's mean given the covariates, learned from the rows `among`. For 0/1 targets, a probability.

        A lasso takes `hint` as one more covariate, and a forest learns what a regression on it leaves.
        """
        weights = self.sample.weights if among is None else self.sample.weights * among
        learned = target[weights > 0]
        if not self.sample.features.shape[1] or np.ptp(learned) == 0:
            return np.full(len(target), np.average(target, weights=weights))
        binary = is_binary(learned)
        if not isinstance(learner, str):
            return self._with_estimator(learner, target, weights, binary)
        recipe, hints = _RECIPES[learner], [] if hint is None else [hint]
        if not recipe.regresses and not hints:
            return self._forest(target, weights, recipe.trees)
        features = self._features(recipe, target, weights, hints) if recipe.regresses else np.column_stack(hints)
        if recipe.regresses and not recipe.lasso and features.shape[1] > len(learned) / 2:
            raise DataError(
                f"{features.shape[1]:,} covariates are too many to fit to {len(learned):,} rows without a penalty. "
                "Use learner='lasso' or 'auto'."
            )
        fits = fit_folds(features, target, weights, self.folds, logistic=binary, lasso=recipe.lasso)
        index = fits.held_out(features, self.folds)
        if recipe.trees and len(learned) >= recipe.rows_for_trees:
            index = self._corrected(index, target, weights, binary, recipe.trees)
        return expit(index) if binary else index

    def residual(self, learner: Any, target: np.ndarray) -> np.ndarray:
        left = target - self.predict(learner, target)
        return without_labels(self.sample, left) if learner in _SHRINKING else left

    def by_arm(self, learner: Any, target: np.ndarray, arms: Treatment) -> np.ndarray:
        """The target's mean under each arm, learned within that arm."""
        columns, shrunk = [], learner in _SHRINKING
        hint = self.common_index(learner, target, arms) if shrunk and self.sample.features.shape[1] else None
        for inside in arms.indicators.T:
            predicted, weights = self.predict(learner, target, inside > 0, hint), self.sample.weights * inside
            columns.append(
                with_label_means(self.sample, predicted, target, weights, self.folds) if shrunk else predicted
            )
        return np.column_stack(columns)

    def propensities(self, learner: Any, arms: Treatment) -> np.ndarray:
        """Each arm's odds are learned against the commonest, which is a multinomial logit if the learner is a logit."""
        received = arms.indicators
        base = 0 if arms.binary else int(received.sum(axis=0).argmax())
        odds = np.ones(received.shape)
        for arm in set(range(odds.shape[1])) - {base}:
            chance = self.predict(learner, received[:, arm], received[:, arm] + received[:, base] > 0)
            odds[:, arm] = np.exp(logit(np.clip(chance, _NEVER, 1 - _NEVER)))
        return odds / odds.sum(axis=1, keepdims=True)

    def require_spread(self, arms: Treatment) -> None:
        for label, inside in zip(arms.arms or (), arms.indicators.T, strict=True):
            counts = np.bincount(self.folds[(inside > 0) & (self.sample.weights > 0)], minlength=1)
            if counts.sum() - counts.max() < 2:
                raise DataError(
                    f"Nearly all rows where {arms.name!r} is {show(label)} lie in one cluster or fold, so the others "
                    "have none to learn from. Merge or drop that arm."
                )

    def _features(self, recipe: _Recipe, target: np.ndarray, weights: np.ndarray, last: list[np.ndarray]) -> np.ndarray:
        """The covariates as the recipe takes them, and then the `last` columns."""
        if recipe.expands:
            return self._expansion.for_target(target, weights > 0, last)
        return np.column_stack([self.matrix, *last]) if last else self.matrix

    def common_index(self, learner: str, target: np.ndarray, arms: Treatment) -> np.ndarray:
        """What the covariates do in all arms alike. A confounder too faint to be chosen in one arm may show here."""
        weights, indicators = self.sample.weights, list(arms.indicators.T[1:])
        columns = self._features(_RECIPES[learner], target, weights, indicators)
        features = columns[:, : columns.shape[1] - len(indicators)]
        fits = fit_folds(columns, target, weights, self.folds, logistic=is_binary(target), lasso=True)
        # Each fold's own intercept would give away the mean of the rows that it left out.
        slopes = fits.slopes[: features.shape[1]]
        return FoldFits(-features.mean(axis=0) @ slopes, slopes).held_out(features, self.folds)

    def _forest(self, target: np.ndarray, weights: np.ndarray, trees: int) -> np.ndarray:
        return out_of_bag_means(
            self._learning_sample, target, weights > 0, trees=trees, seed=self.seed, progress=self.progress
        )

    def _corrected(
        self, index: np.ndarray, target: np.ndarray, weights: np.ndarray, binary: bool, trees: int
    ) -> np.ndarray:
        """Add as much of a forest of the residuals as lowers the held-out loss, which may be none."""
        mean = expit(index) if binary else index
        correction = self._forest(target - mean, weights, trees)
        if not binary:
            step = weights @ (correction * (target - mean)) / max(weights @ correction**2, 1e-300)
            return index + np.clip(step, 0, 2) * correction
        correction = np.clip(correction / (mean * (1 - mean) + 0.01), -3, 3)
        trials = index[:, None] + correction[:, None] * np.linspace(0, 2, 9)
        return trials[:, np.argmin(weights @ (np.logaddexp(0, trials) - target[:, None] * trials))]

    def _with_estimator(self, estimator: Any, target: np.ndarray, weights: np.ndarray, binary: bool) -> np.ndarray:
        from sklearn.base import clone, is_classifier

        name, classifies = type(estimator).__name__, is_classifier(estimator)
        if classifies and not (binary and hasattr(estimator, "predict_proba")):
            raise DataError(
                f"{name} predicts class labels, where a mean or a probability is needed. Give learner= a regressor, "
                "and treatment_learner= a classifier that has predict_proba."
            )
        weighted = np.ptp(self.sample.weights) > 0
        if weighted and "sample_weight" not in inspect.signature(estimator.fit).parameters:
            raise DataError(
                f"{name} takes no sample_weight, so it cannot be used with weight=. Choose another learner."
            )
        unseeded = {
            key: self.seed
            for key, value in estimator.get_params().items()
            if key.endswith("random_state") and value is None
        }
        predicted = np.empty(len(target))
        for fold in range(self.folds.max() + 1):
            held, train = self.folds == fold, (self.folds != fold) & (weights > 0)
            options = {"sample_weight": weights[train]} if weighted else {}
            fitted = clone(estimator).set_params(**unseeded).fit(self.matrix[train], target[train], **options)
            if classifies:
                predicted[held] = fitted.predict_proba(self.matrix[held]) @ fitted.classes_
            else:
                predicted[held] = np.ravel(fitted.predict(self.matrix[held]))
        if not np.isfinite(predicted).all():
            raise DataError(f"{name} made predictions that are not finite. Check its settings.")
        return np.clip(predicted, 0, 1) if binary else predicted
