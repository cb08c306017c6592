"""What a study of a discontinuity, a rollout, a treated region or a causal graph may name."""

from structural import causal
from structural.studies.family import Family

FAMILY = Family(
    estimators=(
        *(causal.rd, causal.did, causal.discover),
        *(causal.synthetic_control, causal.synthetic_did, causal.matrix_completion),
    )
)
