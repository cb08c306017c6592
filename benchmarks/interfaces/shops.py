"""Shopping by category, whole baskets, and choice among places."""

from structural import counterfactual as cf
from structural import datasets, shopping

from .clock import Clock


def categories(clock: Clock) -> None:
    """250 users x 30 trips, in 3 categories of 6 items."""
    users = clock.size(250)
    clock.study(
        f"""data.dataset = {{ type = "simulate_shopping", users = {users}, categories = 3, items = 6, seed = 74 }}
        model = {{ type = "NestedFactorization", controls = ["mailer"] }}
        counterfactual = [{{ scenarios = [{{ type = "PriceChange", relative = 0.1 }}] }}]"""
    )
    made = datasets.simulate_shopping(users, categories=3, items=6, seed=74)
    tables = made.trips, made.purchases, made.prices, made.items, made.users
    train, test = clock.time("ShoppingData, split", lambda: shopping.ShoppingData(*tables).split())
    fit = clock.fit("SVI", lambda: shopping.NestedFactorization(controls=["mailer"]).fit(train))
    clock.each(
        {
            "audit": train.audit,
            "score": lambda: fit.score(test),
            "predict": lambda: fit.predict(test),
            "elasticities": fit.elasticities,
            "own_elasticities": fit.own_elasticities,
            "user_elasticities": lambda: fit.user_elasticities("c0"),
            "for_users": lambda: fit.for_users(test),
            "posterior_predictive": fit.posterior_predictive,
            "validate": lambda: cf.validate(fit, test),
            "price change": lambda: cf.evaluate(fit, cf.PriceChange(relative={0: 0.1})),
            "optimal_prices": lambda: cf.optimal_prices(fit, [0], {0: 0.8}),
            "target_coupons": lambda: cf.target_coupons(fit, 0, 0.3, 0.3, cost=0.8, held_out=test),
            "Poisson factorization": lambda: shopping.PoissonFactorization().fit(train),
            "compare": lambda: shopping.compare(train, test, {"fit": fit, "past": shopping.PastShares()}),
        }
    )


def baskets(clock: Clock) -> None:
    """100 users x 30 trips, among 17 items."""
    users = clock.size(100)
    clock.study(
        f"""data.dataset = {{ type = "simulate_baskets", users = {users}, items = 17, seed = 75 }}
        model = {{ type = "Shopper", controls = ["mailer"] }}
        [[counterfactual]]
        scenarios = [{{ type = "PriceChange", relative = {{ pasta = -0.2 }} }}]
        margin = 0.4"""
    )
    made = datasets.simulate_baskets(users, items=17, seed=75)
    train, test = shopping.ShoppingData(made.trips, made.purchases, made.prices).split()
    fit = clock.fit("SVI", lambda: shopping.Shopper(controls=["mailer"]).fit(train))
    clock.each(
        {
            "complementarity": fit.complementarity,
            "exchangeability": fit.exchangeability,
            "complements": fit.complements,
            "substitutes": fit.substitutes,
            "complete": lambda: fit.complete(["pasta"]),
            "predict": lambda: fit.predict(test),
            "score": lambda: fit.score(test),
            "elasticities": lambda: fit.elasticities(["pasta", "sauce"]),
            "own_elasticities": fit.own_elasticities,
            "for_users": lambda: fit.for_users(test),
            "posterior_predictive": fit.posterior_predictive,
            "price change": lambda: cf.evaluate(fit, cf.PriceChange(relative={"pasta": -0.2}), margin=0.4),
            "target_coupons": lambda: cf.target_coupons(fit, "pasta", 0.3, 0.3, cost=0.8),
        }
    )


def places(clock: Clock) -> None:
    """250 users x 30 visits, among 33 places."""
    users = clock.size(250)
    clock.study(
        f"""data.dataset = {{ type = "simulate_places", users = {users}, places = 33, seed = 76 }}
        model = {{ type = "TravelTimeFactorization", features = ["cuisine", "rating"] }}
        counterfactual = [{{ scenarios = [{{ type = "Remove", items = ["place 6"] }}] }}]"""
    )
    town = datasets.simulate_places(users, places=33, seed=76)
    train, test = clock.time(
        "PlaceData, split", lambda: shopping.PlaceData(town.visits, town.places, town.users).split()
    )
    fit = clock.fit("SVI", lambda: shopping.TravelTimeFactorization(features=["cuisine", "rating"]).fit(train))
    clock.each(
        {
            "predict": fit.predict,
            "score": lambda: fit.score(test),
            "elasticities": fit.elasticities,
            "willingness_to_travel": fit.willingness_to_travel,
            "openings": lambda: fit.openings(kinds="cuisine"),
            "posterior_predictive": fit.posterior_predictive,
            "closing": lambda: cf.evaluate(fit, cf.Remove("place 6")),
        }
    )
