"""What a family of models lets a study file name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from structural import counterfactual


@dataclass(frozen=True)
class Family:
    """A study is checked against these before anything is fitted.

    Attributes:
        models: The classes that `[model]` may name. Each has `fit(data, **options)`.
        estimators: The functions that `[model]` may name instead, which take the table and return the result.
        layouts: What `layout` in `[data]` may name, the default first. Each takes the table that `file` or `dataset`
            gives. With none, the model is fitted to the table itself.
        scenarios: The classes that a `[[counterfactual]]` may name.
        solver: The function whose keyword-only arguments are the options of a `[[counterfactual]]`.
        questions: Further sections, by name. Each takes the fit, and returns a `Result` or a DataFrame.
        exhibits: From the fit, the results that every report shows, by title.
        caveats: From the fit, what all of its answers take for granted.
        rehearse: Given the model, the data and one counterfactual's scenarios and options, raises if they do not fit.
    """

    models: Sequence[type] = ()
    estimators: Sequence[Callable[..., Any]] = ()
    layouts: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    scenarios: Sequence[type] = ()
    solver: Callable[..., Any] = counterfactual.evaluate
    questions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    exhibits: Callable[[Any], Mapping[str, Any]] = lambda fit: {}
    caveats: Callable[[Any], Sequence[str]] = lambda fit: ()
    rehearse: Callable[..., Any] = lambda model, data, scenarios, options: None


def price_scenarios() -> list[type]:
    """Every scenario that acts on a `Demand`."""
    kinds = (getattr(counterfactual, name) for name in counterfactual.__all__)
    base = counterfactual.Scenario
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, base) and kind is not base]
