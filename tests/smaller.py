"""What the tests replace in an example before they run it: {file: {text: replacement}}.

A file that is not named here runs as it stands.
"""

SMALLER = {
    "models/401k_targeting.toml": {'"CausalForest"': '"CausalForest"\ntrees = 200'},
    "models/basket_prices.toml": {"users = 300, items = 20": "users = 150, items = 14"},
    "models/cereal_merger.toml": {"draws = 500": "draws = 50"},
    "models/grocery_coupons.toml": {
        "categories = 25, items_per_category = 10": "categories = 2, items_per_category = 4",
        "5569230": "995242",
    },
    "models/restaurants.toml": {"users = 600, places = 40": "users = 300, places = 25"},
    "models/sealed_bids.toml": {"[fit]": "[fit]\ndraws = 10", "draws = 100": "draws = 20"},
    "models/search_ads.toml": {"advertisers = 8": "advertisers = 6", "draws = 100": "draws = 20"},
    "notebooks/auctions.ipynb": {
        '.csv")': '.csv").query("year in [89, 90] and forest <= 5")',
        "fit(data, seed=0": "fit(data, warmup=50, draws=25, seed=0",
        'method="gpv"': 'method="gpv", draws=10',
        'method="svi"': 'method="svi", draws=5',
        '"advertisers": 10, "queries": 50_000': '"advertisers": 6, "queries": 5_000',
        "draws=50": "draws=10",
    },
    "notebooks/average_effects.ipynb": {'load("401k")': 'load("401k").sample(1500, random_state=0)'},
    "notebooks/bandits.ipynb": {
        "sample(5000)": "sample(600)",
        "runs=300": "steps=500, runs=5",
        "range(300)": "range(5)",
        "runs=50": "steps=200, runs=4",
        "digits, runs=10": "digits, steps=100, runs=4",
        "steps=3000, runs=10": "steps=200, runs=4",
        "sample(3000)": "sample(200)",
    },
    "notebooks/baskets.ipynb": {
        "items=120, min_trips=60": "items=15, min_trips=200",
        "factors=16": "factors=4",
        "size=1000": "size=100",
        "simulate_places(": "simulate_places(users=300, places=25, ",
    },
    "notebooks/choice_and_pricing.ipynb": {
        'method="mcmc"': 'method="mcmc", draws=100',
        "elasticities()": "elasticities(draws=50)",
        "outside_share=0.6": "outside_share=0.6, draws=50",
        "=share,": "=share, draws=50,",
    },
    "notebooks/designs.ipynb": {
        "county_employment()": 'county_employment(folder="../../shared/data")',
        "proposition_99()": 'proposition_99(folder="../../shared/data")',
    },
    "notebooks/dynamic_choice.ipynb": {"draws=400": "draws=40", "draws=100": "draws=40"},
    "notebooks/forests_and_policies.ipynb": {
        "CausalForest()": "CausalForest(trees=200)",
        "trees=1000": "trees=200",
    },
    "notebooks/grocery_coupons.ipynb": {
        "complete_journey()": "complete_journey(categories=2, items_per_category=4)",
        "5569230": "995242",
        "SOFT DRINKS": "FLUID MILK PRODUCTS",
    },
    "notebooks/instruments.ipynb": {
        "DeepIV()": "DeepIV(max_steps=300)",
        "networks=4": "networks=4, max_steps=300",
        "200_000": "20_000",
    },
    "notebooks/markets_and_mergers.ipynb": {"draws=200": "draws=50", "draws=100": "draws=50"},
}
