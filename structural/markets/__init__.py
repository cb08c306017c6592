"""Demand from market shares."""
