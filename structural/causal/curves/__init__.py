"""Instrumental variables for a whole response curve."""
