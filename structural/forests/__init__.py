"""Generalized random forests."""
