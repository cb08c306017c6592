"""Whole baskets, with substitutes and complements."""

from structural.shopping.baskets.fits import ShopperFit
from structural.shopping.baskets.model import Shopper

__all__ = ["Shopper", "ShopperFit"]
