"""What a study of forests may name."""

import functools
from collections.abc import Callable
from typing import Any

from structural import forests, policy
from structural.errors import DataError
from structural.forests.effects import EffectFit
from structural.studies.family import Family


def _of_effects(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def ask(fit: Any, **options: Any) -> Any:
        if not isinstance(fit, EffectFit):
            raise DataError(f"[[{method.__name__}]] needs a CausalForest or an InstrumentalForest as the model.")
        return method(fit, **options)

    return ask


_QUESTIONS = EffectFit.average_effect, EffectFit.best_linear_projection, EffectFit.calibration, EffectFit.rank_effect

FAMILY = Family(
    models=(
        forests.CausalForest,
        forests.InstrumentalForest,
        forests.ProbabilityForest,
        forests.QuantileForest,
        forests.RegressionForest,
    ),
    questions={method.__name__: _of_effects(method) for method in _QUESTIONS} | {"policy": policy.from_forest},
)
