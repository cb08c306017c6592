"""Numerical tools with no economics in them."""
