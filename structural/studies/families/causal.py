"""What a study of an average effect, a linear instrument or a response curve may name."""

from structural import causal
from structural.studies.family import Family

ADJUSTMENT = Family(
    estimators=(
        *(causal.aipw, causal.partially_linear, causal.ipw, causal.matching),
        *(causal.double_selection, causal.outcome_model, causal.residual_balancing),
    ),
    questions={"sensitivity": causal.AverageEffect.sensitivity},
)
INSTRUMENTS = Family(estimators=(causal.iv, causal.late))
CURVES = Family(
    models=(causal.DeepIV, causal.SieveIV),
    questions={name: getattr(causal.Curve, name) for name in ("predict", "effect", "slope", "best_prices")},
)
