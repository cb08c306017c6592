"""Choice across many categories, with factorized tastes."""
