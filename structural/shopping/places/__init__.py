"""Choice among places, with factorized tastes and sensitivity to distance."""

from structural.shopping.places.data import PlaceData
from structural.shopping.places.fits import PlacesFit
from structural.shopping.places.model import TravelTimeFactorization

__all__ = ["PlaceData", "PlacesFit", "TravelTimeFactorization"]
