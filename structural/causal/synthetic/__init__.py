"""Untreated paths built from other units: synthetic control, synthetic DiD and matrix completion."""
