"""Choice across many categories, with factorized tastes."""

from structural.shopping.audit import Audit
from structural.shopping.baskets import Shopper, ShopperFit
from structural.shopping.comparison import Comparison, compare, tune
from structural.shopping.data import ShoppingData
from structural.shopping.fits import ShoppingFit
from structural.shopping.habits import PastShares
from structural.shopping.models import NestedFactorization
from structural.shopping.places import PlaceData, PlacesFit, TravelTimeFactorization
from structural.shopping.poisson import PoissonFactorization, PoissonFit

__all__ = [
    "Audit",
    "Comparison",
    "NestedFactorization",
    "PastShares",
    "PlaceData",
    "PlacesFit",
    "PoissonFactorization",
    "PoissonFit",
    "Shopper",
    "ShopperFit",
    "ShoppingData",
    "ShoppingFit",
    "TravelTimeFactorization",
    "compare",
    "tune",
]
