"""Drawing from either NumPyro model, given a normal guess at its posterior."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from structural.inference.chains import Posterior
from structural.inference.nuts import sample_nuts
from structural.inference.program import Program
from structural.inference.settings import Settings
from structural.inference.starts import Gaussian
from structural.inference.svi import fit_svi


def draw_posterior(program: Program, arrays: Any, settings: Settings, guess: Gaussian) -> Posterior:
    if settings.method == "mcmc":
        return sample_nuts(program, arrays, settings, guess)
    return fit_svi(program, arrays, settings, guess.mean, np.linalg.norm(guess.root, axis=1))


def split_sites(vector: np.ndarray, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The sites that lie end to end along the last axis."""
    parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1], axis=-1)
    return {name: part.reshape(vector.shape[:-1] + shapes[name]) for name, part in zip(shapes, parts, strict=True)}
