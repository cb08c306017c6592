"""Estimators whose credibility comes from a research design."""
