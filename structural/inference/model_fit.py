"""The fit of a user's own NumPyro function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import xarray as xr

from structural.errors import DataError
from structural.inference import predictive
from structural.inference.binding import bind
from structural.inference.fits import Fit, subsample
from structural.inference.program import Program
from structural.numerics.batches import map_draws
from structural.numerics.precision import in_float64
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import on_request
from structural.storable import NOT_STORED, storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ModelFit(Fit):
    """The fit of a user's own NumPyro function. Its rows are the model's latent and deterministic sites.

    Attributes:
        is_part: Whether `data` are only one process's part of what was fitted.
    """

    model: Callable[..., Any] | None = field(metadata=NOT_STORED)
    data: Any
    hessian_draws: np.ndarray | None = None
    is_part: bool = False

    @property
    def title(self) -> str:
        return f"{getattr(self.model, '__name__', 'NumPyro model')}, fitted by {self.method.upper()}"

    def parameter_draws(self, draws: int, seed: int = 0) -> dict[str, np.ndarray]:
        """The value of each site in that many draws. `draws=0` gives the point estimate as one draw."""
        return self.estimates.split(subsample(self.estimates.estimate, self.estimates.draws, draws, seed))

    @in_float64
    def posterior_predictive(self, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """The mean, spread and extremes of each observed site, beside those of data simulated from the fit."""
        if self.is_part:
            raise DataError("This fit holds only one part of its data. Check a fit to a sample of the rows instead.")
        program, arrays = self._bound()
        values = self.parameter_draws(draws, seed)
        replicates = predictive.replicate(program, values, arrays, seed)
        return predictive.check("posterior", predictive.observations(program, values, arrays), replicates)

    @in_float64
    def with_model(self, model: Callable[..., Any]) -> "ModelFit":
        """The same fit with its function attached again, as after loading."""
        program, arrays = bind(model, self.data)
        fitted = {variable.name: variable.shape for variable in self.estimates.variables}
        found = {
            name: like.shape for name, like in jax.eval_shape(program.constrain, np.zeros(program.size), arrays).items()
        }
        if found != fitted:
            raise DataError(
                f"This function has the sites {found}, but the fit has {fitted}. Pass the one that was fitted."
            )
        return dataclasses.replace(self, model=model)

    def _bound(self) -> tuple[Program, list[Any]]:
        if self.model is None:
            raise DataError("This fit was loaded without its function. Pass it: structural.load(path, model=fn).")
        return bind(self.model, self.data)

    @in_float64
    def _data_groups(self) -> dict[str, xr.Dataset]:
        if self.model is None or self.is_part:
            return {}
        program, arrays = self._bound()
        layout = self.estimates.draws.shape[:2]
        values = self.parameter_draws(layout[0] * layout[1])
        # Leave-one-out formulas take the draws for a posterior, whose spread is the Hessian's and not the sandwich's.
        model_based = values if self.hessian_draws is None else self.estimates.split(self.hessian_draws)
        pointwise = functools.cache(lambda: map_draws(Program.pointwise, program, model_based, arrays))
        replicates = functools.cache(lambda: predictive.replicate(program, values, arrays, self.settings.seed))

        def group(shapes: Mapping[str, Any], compute: Callable[[], Any]) -> xr.Dataset:
            return xr.Dataset(
                {
                    name: on_request(
                        ("chain", "draw", *site_axes(name, like.shape)),
                        layout + like.shape,
                        like.dtype,
                        lambda name=name: compute()[name],  # type: ignore[misc]
                    )
                    for name, like in shapes.items()
                }
            )

        observed = predictive.observations(program, values, arrays)
        first = jax.tree.map(lambda leaf: leaf[0], values)
        return {
            "log_likelihood": group(jax.eval_shape(program.pointwise, first, arrays), pointwise),
            "posterior_predictive": group(observed, replicates),
            "observed_data": xr.Dataset(
                {name: (site_axes(name, value.shape), value) for name, value in observed.items()}
            ),
        }


def site_axes(name: str, shape: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(f"{name}_dim_{axis}" for axis in range(len(shape)))
