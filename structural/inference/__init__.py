"""MCMC, SVI and maximum likelihood, written once for any NumPyro model."""

from structural.inference.custom import fit, prior_predictive
from structural.inference.fits import Fit
from structural.inference.model_fit import ModelFit
from structural.inference.settings import Settings

__all__ = ["Fit", "ModelFit", "Settings", "fit", "prior_predictive"]
