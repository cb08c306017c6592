"""Panels of units over time, and difference-in-differences under staggered adoption."""
