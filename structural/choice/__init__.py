"""Discrete choice from individual purchases: logit, nested logit and mixed logit."""

from structural.choice.data import ChoiceData
from structural.choice.fits import ChoiceFit
from structural.choice.models import ChoiceModel, Logit, MixedLogit, NestedLogit

__all__ = ["ChoiceData", "ChoiceFit", "ChoiceModel", "Logit", "MixedLogit", "NestedLogit"]
