"""NumPyro distributions as a name and arguments, for saved priors and those in study files."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro import distributions
from numpyro.distributions import transforms

from structural.errors import DataError, require_one_of
from structural.numerics.precision import in_float64

_KNOWN = {
    name: kind
    for module, base in ((distributions, distributions.Distribution), (transforms, transforms.Transform))
    for name, kind in vars(module).items()
    if (isinstance(kind, type) and issubclass(kind, base)) or name in ("TruncatedNormal", "TruncatedCauchy")
}
# Constructor arguments that are kept under another name, and those that restate another argument.
_ATTRIBUTES = {"base_distribution": "base_dist"}
_SKIPPED = {"validate_args", "domain", "covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix"}


@in_float64
def distribution_arguments(distribution: Any) -> dict[str, Any]:
    """The arguments that build the same distribution, or transform, again."""
    kind = type(distribution)
    names = [name for name in inspect.signature(kind).parameters if name not in _SKIPPED]
    if _KNOWN.get(kind.__name__) is not kind or not all(hasattr(distribution, _ATTRIBUTES.get(n, n)) for n in names):
        raise DataError(f"A {kind.__name__} prior cannot be saved. Use one of NumPyro's own distributions.")
    return {name: getattr(distribution, _ATTRIBUTES.get(name, name)) for name in names}


@in_float64
def build_distribution(name: str, arguments: Mapping[str, Any]) -> Any:
    require_one_of("type", name, _KNOWN)
    arrays = {key: np.asarray(value, float) if _is_numbers(value) else value for key, value in arguments.items()}
    try:
        return _KNOWN[name](**arrays)
    except (TypeError, ValueError) as error:
        raise DataError(f"The prior {name} cannot be built from {dict(arguments)}: {error}") from None


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and np.asarray(value).dtype.kind in "if"
