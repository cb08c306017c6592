"""The result of `average_effect`."""

from dataclasses import dataclass, replace

from structural.results.estimate import Estimate
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AverageEffects(Estimate):
    """A row for each arm and group."""

    def headline(self, level: float = 0.95) -> list[str]:
        """A sentence for each row, since none is the main one."""
        return [Estimate.headline(replace(self, main=row), level)[0] for row in range(len(self.names))]
