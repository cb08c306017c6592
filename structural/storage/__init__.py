"""Fits and results in one versioned file, with no pickle."""

from structural.storage.archive import load, save

__all__ = ["load", "save"]
