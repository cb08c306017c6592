"""Time every public call on simulated inputs that nothing was tuned to.

python -m benchmarks.interfaces [FAMILY ...] [--scales 1 10] [--through python run] [--calls PATTERN]
"""

# The function of this name, in this module, makes a family's calls.
FAMILIES = {
    name: module
    for module, names in {
        "demand": ("logit", "mixed_logit", "many_items", "market_shares", "custom_model"),
        "shops": ("categories", "baskets", "places"),
        "games": ("dynamic_choice", "sealed_bids", "search_ads"),
        "effects": ("average_effects", "instruments", "curves", "designs", "synthetic_controls"),
        "learning": ("causal_forest", "other_forests", "policies", "bandit_agents", "files"),
    }.items()
    for name in names
}
