"""One declaration for each family of models."""

from structural.studies.families import auctions, choice, dynamic, forests, markets, shopping

FAMILIES = [module.FAMILY for module in (choice, shopping, markets, dynamic, auctions, forests)]
