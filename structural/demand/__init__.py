"""What counterfactuals know about demand: a `Market`, and a `Demand` that says what is bought in it."""

from structural.demand.consumers import Consumers
from structural.demand.market import Market
from structural.demand.protocol import Demand, DemandFit

__all__ = ["Consumers", "Demand", "DemandFit", "Market"]
