"""A fitted choice model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from structural.choice.data import ChoiceData
from structural.choice.demand import ChoiceDemand, ChoiceParameters
from structural.choice.effects import Effects, probabilities
from structural.choice.individuals import case_log_likelihood, user_draws
from structural.choice.one_price import one_price_market
from structural.choice.parts import Whole
from structural.choice.problem import Problem
from structural.choice.simulation import check_choices, simulate_choices
from structural.choice.specification import Specification
from structural.demand.market import Market
from structural.errors import DataError, listing, require_count
from structural.inference.fits import Fit, subsample
from structural.numerics.precision import in_float64
from structural.results.checks import PredictiveCheck
from structural.results.inference_data import coordinate, on_request
from structural.results.table import Table
from structural.storable import storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class ChoiceFit(Fit):
    """A fitted `Logit`, `NestedLogit` or `MixedLogit`.

    Predictions and effects come as a `Table`: a DataFrame of values at the point estimate, whose `summary()` and
    `plot()` give their intervals over `draws` draws.

    Attributes:
        model: The model that was fitted.
        data: The data it was fitted to, with only the columns that it uses.
        whole: If `data` are one process's part of what was fitted, the numbers of `parts`, `cases` and `users`.
    """

    model: Any
    specification: Specification
    data: ChoiceData
    point: np.ndarray
    vectors: np.ndarray
    simulation_errors: np.ndarray | None
    hessian_vectors: np.ndarray | None = None
    whole: Whole | None = None

    @property
    def title(self) -> str:
        size = self.whole or Whole(1, len(self.data.cases), 0 if self.data.users is None else len(self.data.users))
        users = "" if self.data.users is None else f" by {size.users:,} users"
        value = "" if self.log_likelihood is None else f"; log-likelihood {self.log_likelihood:,.3f}"
        how = f"fitted by {self.method.upper()} to {size.cases:,} choices{users}{value}"
        return f"{type(self.model).__name__}({self.model.formula!r}), {how}"

    def predict(self, data: ChoiceData | None = None, *, personal: bool = False, draws: int = 200) -> Table:
        """Choice probabilities, a row per case and a column per item; by default of the fitted data.

        With `personal`, a mixed logit uses each user's own tastes given their fitted history, averaged over the
        draws. Otherwise it averages over the population's.
        """
        data, design = self.data if data is None else data, self.specification.design
        market = design.market(data)
        require_count("draws", draws, 2)
        if personal:
            parameters = self._personal_draws(data, draws)
            values = probabilities(self.specification, parameters, market)
            point, lazily = values.mean(axis=0), lambda: values
        else:
            point = probabilities(self.specification, self.parameter_draws(0), market)[0]
            lazily = lambda: probabilities(self.specification, self.parameter_draws(draws), market)  # noqa: E731
        return Table.of("probability", pd.DataFrame(point, data.cases, pd.Index(design.items, name="item")), lazily)

    def elasticities(self, at: ChoiceData | Market | None = None, *, draws: int = 1000) -> Table:
        """Price elasticities of the aggregate shares: the row's share responds to the column's price."""
        return self._effects(at, draws).elasticities()

    def diversion_ratios(self, at: ChoiceData | Market | None = None, *, draws: int = 1000) -> Table:
        """Of the sales that the row's item loses when its price rises, the part that goes to the column's."""
        return self._effects(at, draws).diversion_ratios()

    def marginal_effects(self, feature: str, at: ChoiceData | Market | None = None, *, draws: int = 1000) -> Table:
        """The slope of the row's share in the column's item's `feature`; one column if it describes the consumer."""
        return self._effects(at, draws).marginal_effects(feature)

    def willingness_to_pay(
        self, at: ChoiceData | Market | None = None, *, quantile: float = 0.5, draws: int = 1000
    ) -> Table:
        """The price rise that offsets one more unit of each feature, for the median consumer or another `quantile`."""
        return self._effects(at, draws).willingness_to_pay(quantile)

    @in_float64
    def user_coefficients(self, data: ChoiceData | None = None, *, draws: int = 1000, seed: int = 0) -> Table:
        """A mixed logit's posterior mean coefficients for each user, given their choices in `data` or in the fit."""
        data = self.data if data is None else data
        normals = self._user_normals(data, self.parameter_draws(draws, seed).vector, seed).swapaxes(1, 2)
        signs = np.array(self.specification.layout.random.signs)
        normals[..., signs != 0] = signs[signs != 0] * np.exp(normals[..., signs != 0])
        users, names = data.cases if data.users is None else data.users, self.specification.taste_names
        frame = pd.DataFrame(normals.mean(axis=0), users, pd.Index(names, name="taste"))
        return Table.of("coefficient", frame, lambda: normals)

    def simulation_error(self) -> pd.Series:
        """How far finitely many `simulations` may have moved each estimate; zero if nothing was simulated."""
        errors = 0.0 if self.simulation_errors is None else self.simulation_errors
        return pd.Series(errors, pd.Index(self.estimates.rows, name="parameter"), name="simulation_error")

    @in_float64
    def posterior_predictive(self, draws: int = 400, seed: int = 0) -> PredictiveCheck:
        """Compare the observed shares, repeat purchases and prices paid with those of simulated users."""
        require_count("draws", draws, 2)
        problem = Problem(self.specification, self._all_data("Check a fit to a sample of the users instead."))
        return check_choices("posterior", problem, self.parameter_draws(draws, seed).vector, seed)

    def parameter_draws(self, draws: int, seed: int = 0) -> ChoiceParameters:
        return ChoiceParameters(subsample(self.point, self.vectors, draws, seed))

    def market(self, data: ChoiceData | None = None) -> Market:
        """The cases of `data`, or of the fit, as the consumer types of one market. `.at_means()` averages it."""
        remedy = "Say whom the answer is for with at=, such as a sample of the users of all the parts."
        return self.specification.design.market(self._all_data(remedy) if data is None else data).distinct()

    def one_price_market(self, market: Market) -> tuple[Market, list[str]]:
        return one_price_market(self.specification, self.parameter_draws(0), market)

    def demand_for(self, market: Market, evaluations: int = 1) -> ChoiceDemand:
        known = self.specification.design.items
        if market.items[: len(known)] != known or np.max(market.like) >= len(known):
            raise DataError(f"The market's items must be {listing(known, 10)}, in that order. Start from fit.market().")
        return ChoiceDemand.sized_for(self.specification, market, evaluations)

    @in_float64
    def user_parameters(self, history: ChoiceData, draws: int, seed: int) -> ChoiceParameters:
        """Draws with `normals[draw, taste, user]` for the fitted users, given their choices in `history` alone.

        A user who is not in it borrows, in each draw, the tastes of a random one who is.
        """
        rng, fitted = np.random.default_rng(seed), self._all_data("Fit the users to be targeted in one process.")
        vectors = self.parameter_draws(draws, seed).vector
        normals = self._user_normals(history, vectors, seed)
        own = pd.Index(history.users).astype(str).get_indexer(pd.Index(fitted.users).astype(str))
        rows = np.where(own < 0, rng.integers(normals.shape[2], size=(len(vectors), 1, len(own))), own)
        order = rng.permutation(len(vectors))
        return ChoiceParameters(vectors[order], normals=np.take_along_axis(normals, rows, axis=2)[order])

    def _all_data(self, remedy: str) -> ChoiceData:
        if self.whole is not None:
            raise DataError(f"This fit holds only one of the {self.whole.parts} parts of its data. {remedy}")
        return self.data

    def _effects(self, at: ChoiceData | Market | None, draws: int) -> Effects:
        require_count("draws", draws, 2)
        market = at if isinstance(at, Market) else self.market(at)
        self.demand_for(market)
        return Effects(self.specification, market, self.parameter_draws(0), lambda: self.parameter_draws(draws))

    def _user_normals(self, data: ChoiceData, vectors: np.ndarray, seed: int) -> np.ndarray:
        if self.specification.layout.tastes is None:
            raise DataError("Only a MixedLogit has coefficients that differ between users.")
        self.specification.design.item_positions(data)
        if data.chosen_rows is None or len(vectors) < 2:
            raise DataError("Users' own tastes need their choices (chosen=), and at least two draws.")
        return user_draws(Problem(self.specification, data), vectors, seed, self.settings.progress)

    @in_float64
    def _personal_draws(self, data: ChoiceData, draws: int) -> ChoiceParameters:
        if self.data.users is None or data.users is None or data.user_of_case is None:
            raise DataError("Personal predictions need user= in both the fitted data and the new data.")
        known = self.data.users.astype(str).get_indexer(data.users.astype(str))
        if (known < 0).any():
            raise DataError(
                f"{(known < 0).sum():,} of {known.size:,} users have no history in the fitted data "
                f"({data.users.name} = {listing(data.users[known < 0])}). Predict them with personal=False."
            )
        vectors = self.parameter_draws(draws).vector
        normals = self._user_normals(self.data, vectors, self.settings.seed)
        return ChoiceParameters(vectors, normals=normals[:, :, known[data.user_of_case], None])

    def _data_groups(self) -> dict[str, xr.Dataset]:
        if self.whole is not None:
            return {}
        problem, seed = Problem(self.specification, self.data), self.settings.seed
        # Leave-one-out formulas take the draws for a posterior, whose spread is the Hessian's and not the sandwich's.
        model_based = self.vectors if self.hessian_vectors is None else self.hessian_vectors
        shape, labels = (*self.vectors.shape[:2], len(self.data.cases)), {"case": coordinate(self.data.cases)}

        def group(dtype: type, compute: Any, draws: np.ndarray) -> xr.Dataset:
            values = on_request(
                ("chain", "draw", "case"),
                shape,
                dtype,
                in_float64(lambda: compute(problem, draws.reshape(-1, self.point.size), seed)),
            )
            return xr.Dataset({"choice": values}, labels)

        return {
            "log_likelihood": group(float, partial(case_log_likelihood, progress=self.settings.progress), model_based),
            "posterior_predictive": group(np.int32, simulate_choices, self.vectors),
            "observed_data": xr.Dataset({"choice": ("case", self.data.item_of_row[self.data.chosen_rows])}, labels),
        }
