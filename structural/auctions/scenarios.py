"""Changes to an auction's rules. They only describe the change; each model applies them in its own way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, NoReturn

from structural.errors import DataError, listing, require_count, require_one_of, show
from structural.results.result import format_number

SEALED_FORMATS = ("first_price", "second_price")
POSITION_FORMATS = ("gsp", "vcg", "pay_per_bid")


def require_number(argument: str, value: Any, *, positive: bool = False) -> None:
    usable = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not usable or float(value) < 0 or (positive and value == 0):
        raise DataError(f"{argument} must be a number {'above 0' if positive else 'of at least 0'}, not {value!r}.")


def format_name(text: Any, allowed: Sequence[str]) -> str:
    """`"second price"`, `"Second-Price"` and `"second_price"` are one format."""
    name = "_".join(str(text).lower().replace("-", " ").split())
    require_one_of("format", name, allowed)
    return name


def _require_mapping(argument: str, given: Any, example: str) -> None:
    if not isinstance(given, Mapping) or not given:
        raise DataError(f"{argument} takes a dictionary such as {example}, not {given!r}.")


@dataclass(frozen=True)
class Reserve:
    """A new reserve price: the least that wins, or in procurement the most. In a position auction, a price per click.

    Attributes:
        price: The reserve. It cannot be more lenient than the one under which the data were collected.
        times: For `FirstPrice`: makes `price` a multiple of a column of the data, of the observed `"reserve"`, or of
            each auction's `"typical_bid"` given its covariates.
        rank_score: For `PositionAuction`: the reserve applies to bid times score, not to the bid.
    """

    price: float
    _: KW_ONLY
    times: str | None = None
    rank_score: bool = False

    def __post_init__(self) -> None:
        require_number("Reserve's price", self.price)

    def __str__(self) -> str:
        unit = f" times {self.times}" if self.times else " on rank scores" * self.rank_score
        return f"A reserve of {format_number(self.price)}{unit}"


@dataclass(frozen=True)
class AuctionFormat:
    """Another payment rule.

    Attributes:
        format: `"first_price"` or `"second_price"` for `FirstPrice`; `"gsp"`, `"vcg"` or `"pay_per_bid"` for
            `PositionAuction`. `"vickrey"` means the truthful one of either.
    """

    format: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", format_name(self.format, (*SEALED_FORMATS, *POSITION_FORMATS, "vickrey")))

    def among(self, allowed: Sequence[str]) -> str:
        """The format's name in a model that knows the `allowed` ones, of which the second is truthful."""
        return format_name(allowed[1] if self.format in ("vickrey", "vcg") else self.format, allowed)

    def __str__(self) -> str:
        name = self.format.upper() if len(self.format) == 3 else self.format.replace("_", " ").capitalize()
        return f"{name} payments"


@dataclass(frozen=True)
class QualityScores:
    """New ranking scores in a position auction. How often each ad is clicked in a given position does not change.

    Attributes:
        to: A new median score by advertiser, or `"clickability"` to make everyone's proportional to it.
        relative: A change by advertiser: 0.1 raises the score by 10%.
        squash: Raises every score to this power, last: 1 changes nothing, and 0 ranks by bid alone. It shrinks
            the scores' shocks too, so at 0 GSP has a range of equilibria, and just above 0 it may have none.
    """

    to: Mapping[Any, float] | str | None = None
    _: KW_ONLY
    relative: Mapping[Any, float] | None = None
    squash: float | None = None

    def __post_init__(self) -> None:
        if self.to is None and self.relative is None and self.squash is None:
            raise DataError("QualityScores needs to=, relative= or squash=.")
        if isinstance(self.to, str):
            require_one_of("to", self.to, ["clickability"])
        elif self.to is not None:
            _require_mapping("QualityScores' to=", self.to, "{'acme': 0.05}")
            for name, score in self.to.items():
                require_number(f"The score of {show(name)}", score, positive=True)
        if self.relative is not None:
            _require_mapping("QualityScores' relative=", self.relative, "{'acme': 0.1}")
            for name, change in self.relative.items():
                factor = 1 + change if isinstance(change, Real) else change
                require_number(f"One plus the change in the score of {show(name)}", factor, positive=True)
        if self.squash is not None:
            require_number("squash=", self.squash)

    def __str__(self) -> str:
        named = [*(self.to if isinstance(self.to, Mapping) else ()), *(self.relative or ())]
        parts = ["set to clickability"] * isinstance(self.to, str) + [f"changed for {listing(named)}"] * bool(named)
        return "Scores " + " and ".join(parts + [f"raised to the power {self.squash}"] * (self.squash is not None))


@dataclass(frozen=True)
class Slots:
    """Fewer or more positions in a position auction.

    Attributes:
        count: How many ads are shown.
        effects: The clicks of each added position relative to the first. Left out, they go on falling at the
            fitted positions' average rate.
    """

    count: int
    effects: Sequence[float] | None = None

    def __post_init__(self) -> None:
        require_count("count", self.count, 1)
        if isinstance(self.effects, Real | str):
            raise DataError(f"effects= lists a number for each added position, such as [0.1], not {self.effects!r}.")
        for effect in () if self.effects is None else self.effects:
            require_number("Each of effects=", effect, positive=True)

    def __str__(self) -> str:
        return f"{self.count} slot{'s' * (self.count > 1)}"


@dataclass(frozen=True, init=False)
class RemoveBidder:
    """These advertisers or bidders stay away. For `FirstPrice`, a label may also name a group."""

    bidders: tuple[Any, ...]

    def __init__(self, *bidders: Any) -> None:
        object.__setattr__(self, "bidders", _labels("RemoveBidder", bidders))

    def __str__(self) -> str:
        return f"Without {listing(self.bidders)}"


@dataclass(frozen=True)
class Bidders:
    """Another number of potential bidders in every first-price auction. With groups, give a number by group.

    Attributes:
        count: The new number.
        add: How many more, or fewer if negative. Newcomers draw their values as the auction's own bidders do.
    """

    count: int | Mapping[Any, int] | None = None
    _: KW_ONLY
    add: int | Mapping[Any, int] | None = None

    def __post_init__(self) -> None:
        if (self.count is None) == (self.add is None):
            raise DataError("Bidders needs either a count, as in Bidders(4), or a change, as in Bidders(add=1).")
        argument, given, least = ("count", self.count, 0) if self.add is None else ("add", self.add, -1000)
        for number in given.values() if isinstance(given, Mapping) else [given]:
            require_count(argument, number, least)

    def __str__(self) -> str:
        given, sign = (self.count, "") if self.add is None else (self.add, "+")
        pairs = given.items() if isinstance(given, Mapping) else [("", given)]
        return "Bidders: " + ", ".join(f"{number:{sign}d} {group}".strip() for group, number in pairs)


@dataclass(frozen=True)
class BidPreference:
    """Favour some groups in a first-price auction. The winner still pays, or is paid, its own bid.

    Attributes:
        groups: A preference by group. With 0.05, a bid counts as if multiplied by 1.05, or in procurement divided
            by it, against both its rivals and the reserve.
    """

    groups: Mapping[Any, float]

    def __post_init__(self) -> None:
        _require_mapping("BidPreference", self.groups, "{'small': 0.05}")
        for group, preference in self.groups.items():
            require_number(f"The preference for {show(group)}", preference)

    def __str__(self) -> str:
        return "A preference of " + ", ".join(f"{100 * size:g}% for {group}" for group, size in self.groups.items())


@dataclass(frozen=True, init=False)
class SetAside:
    """Only these groups may bid in a first-price auction. Add `Bidders` for any entry that this would attract."""

    groups: tuple[Any, ...]

    def __init__(self, *groups: Any) -> None:
        object.__setattr__(self, "groups", _labels("SetAside", groups))

    def __str__(self) -> str:
        return f"Set aside for {listing(self.groups)}"


def _labels(scenario: str, given: tuple[Any, ...]) -> tuple[Any, ...]:
    labels = tuple(given[0]) if len(given) == 1 and isinstance(given[0], list | set) else given
    if not labels:
        raise DataError(f"{scenario} needs at least one label.")
    return labels


def refuse_scenario(scenario: Any, model: str, kinds: Sequence[type]) -> NoReturn:
    raise DataError(
        f"{type(scenario).__name__} is not a scenario for {model}, which takes "
        f"{', '.join(kind.__name__ for kind in kinds)}. Pass each on its own."
    )


def describe(scenarios: Sequence[Any]) -> str:
    return "; ".join(map(str, scenarios)) or "No change"
