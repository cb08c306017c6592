"""Choice across many categories, with factorized tastes."""

from structural.shopping.audit import Audit
from structural.shopping.data import ShoppingData
from structural.shopping.fits import ShoppingFit
from structural.shopping.models import NestedFactorization
from structural.shopping.poisson import PoissonFactorization, PoissonFit

__all__ = ["Audit", "NestedFactorization", "PoissonFactorization", "PoissonFit", "ShoppingData", "ShoppingFit"]
