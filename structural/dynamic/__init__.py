"""Dynamic discrete choice: agents who weigh what today's action does to tomorrow's state."""

from structural.dynamic.bus import BusEngine
from structural.dynamic.curves import Curves
from structural.dynamic.data import DecisionData
from structural.dynamic.estimation import DynamicSettings
from structural.dynamic.fits import DynamicFit
from structural.dynamic.models import DynamicChoice
from structural.dynamic.outcome import DynamicOutcome
from structural.dynamic.rules import Frequencies, Increments
from structural.dynamic.scenarios import ParameterChange, TransitionChange
from structural.dynamic.solution import Solution

__all__ = [
    "BusEngine",
    "Curves",
    "DecisionData",
    "DynamicChoice",
    "DynamicFit",
    "DynamicOutcome",
    "DynamicSettings",
    "Frequencies",
    "Increments",
    "ParameterChange",
    "Solution",
    "TransitionChange",
]
