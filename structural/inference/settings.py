"""The options that every `fit` shares."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from structural.errors import DataError, require_count, require_one_of, suggestion
from structural.storable import storable

METHODS = ("mcmc", "svi", "mle")
COVARIANCES = ("sandwich", "hessian", "opg")


@storable
@dataclass(frozen=True)
class Settings:
    """Keyword arguments of every `fit`. MCMC and SVI also take `checkpoint`, a file to save to and resume from.

    Attributes:
        method: `"mcmc"`, `"svi"` or `"mle"`.
        seed: The same seed gives the same result, whatever the number of cores.
        chains: MCMC chains. Draws from SVI and MLE are laid out in as many chains, for ArviZ.
        warmup: MCMC iterations per chain that tune the sampler and are thrown away.
        draws: Kept draws per chain. Left out, 1,000 are kept, and MCMC runs up to eight times as long, thinned,
            if its diagnostics ask for it.
        target_accept: MCMC's acceptance rate. Raise it if there are divergences.
        covariance: After MLE: `"sandwich"`, `"hessian"` or `"opg"`. Left out, it is the sandwich unless there
            are too few clusters for one.
        max_steps: The most iterations of MLE (500) or steps of SVI (20,000).
        progress: Whether work that takes over two seconds shows a progress bar.
    """

    method: str = "mcmc"
    seed: int = 0
    chains: int = 4
    warmup: int = 500
    draws: int | None = None
    target_accept: float = 0.8
    covariance: str | None = None
    max_steps: int | None = None
    progress: bool = True
    # A family with estimators of its own, such as GMM, widens these in a subclass.
    methods: ClassVar[tuple[str, ...]] = METHODS

    @classmethod
    def of(cls, method: str, options: dict[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise DataError(f"fit() has no option {name!r}. {suggestion(name, known)}")
        return cls(method, **options)

    def __post_init__(self) -> None:
        require_one_of("method", self.method, self.methods)
        require_count("seed", self.seed, 0)
        require_count("chains", self.chains, 1)
        require_count("warmup", self.warmup, 1)
        require_count("draws", self.kept, 4)
        if self.max_steps is not None:
            require_count("max_steps", self.max_steps, 1)
        if not isinstance(self.target_accept, float) or not 0 < self.target_accept < 1:
            raise DataError(f"target_accept= is a probability between 0 and 1, not {self.target_accept!r}.")
        if self.covariance is not None:
            require_one_of("covariance", self.covariance, COVARIANCES)
            if self.method in ("mcmc", "svi"):
                raise DataError(f"covariance= applies to method='mle', not to method={self.method!r}.")

    @property
    def kept(self) -> int:
        return 1000 if self.draws is None else self.draws
