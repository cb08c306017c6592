"""Causal graphs from conditional independences."""
