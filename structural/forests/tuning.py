"""Choosing a forest's settings by out-of-bag loss: squared error, or for effects the R-loss (Nie and Wager, 2021)."""

from dataclasses import dataclass, replace

import numpy as np

from structural.forests.averaging import Averager
from structural.forests.grove import Query
from structural.forests.ranks import Rows
from structural.forests.regression import LocalRegression
from structural.forests.settings import Forest, stream
from structural.numerics.threads import progress_bar
from structural.results.result import Finding
from structural.scores import Score, average, covariance_of

_CANDIDATES, _TREES = 24, 200
_TUNED = "min_leaf", "features_per_split", "sample_fraction", "grow_fraction", "min_share"


@dataclass(frozen=True, eq=False)
class Tuner:
    rows: Rows
    regression: LocalRegression
    clusters: np.ndarray | None
    seed: int

    def best(self, given: Forest, progress: bool) -> tuple[Forest, Finding]:
        """The best of some random settings, among those that beat the given ones by two standard errors."""
        candidates, losses = [given, *self._candidates(given)], []
        with progress_bar("Tuning", len(candidates), progress) as bar:
            for candidate in candidates:
                losses.append(self._losses(candidate))
                bar.update()
        saved = losses[0][:, None] - np.stack(losses, axis=1)
        gains = average(Score(np.where(np.isfinite(saved).all(axis=0), saved, 0)), self.regression.weights)
        errors = np.sqrt(np.diag(covariance_of(gains.influence, self.clusters)[0]))
        if (best := int(np.where(gains.values > 2 * errors, gains.values, 0).argmax())) == 0:
            return given, Finding(
                f"Tuning kept the given settings: none of {len(losses) - 1} others was clearly better."
            )
        chosen = ", ".join(f"{name}={getattr(candidates[best], name)}" for name in _TUNED)
        return candidates[best], Finding(f"Tuning chose {chosen}.")

    def _candidates(self, given: Forest) -> list[Forest]:
        rng, most = np.random.default_rng(stream(self.seed, "tuning")), given.tried_features(self.rows.ranks.shape[1])
        drawn = [
            replace(
                given,
                min_leaf=int(max(2, self.rows.weighted / 32) ** rng.random()),
                features_per_split=int(rng.integers(-(-most // 3), most + 1)),
                sample_fraction=float(rng.choice([0.1, 0.2, 0.35, 0.5, 0.5, 0.5])),
                grow_fraction=float(rng.choice([0.5, 0.6, 0.7, 0.8])),
                min_share=float(rng.choice([0.01, 0.05, 0.1, 0.2])),
            )
            for _ in range(_CANDIDATES)
        ]
        return [model for model in drawn if model.rows_needed(self.regression.treated) <= self.rows.weighted]

    def _losses(self, candidate: Forest) -> np.ndarray:
        """Each row's loss under a small forest, less the part that a large one would not have."""
        regression, seed = self.regression, stream(self.seed, "tuning")
        averager = Averager.grow(replace(candidate, trees=_TREES), self.rows, regression, seed, None)
        estimate, _, noise = averager.predict(Query.out_of_bag(self.rows))
        if regression.effects == 0:
            return np.sum((regression.outcomes - estimate) ** 2 - noise**2, axis=1)
        explained = np.sum(regression.treatments * estimate, axis=1)
        return (regression.outcomes[:, 0] - explained) ** 2 - np.sum((regression.treatments * noise) ** 2, axis=1)
