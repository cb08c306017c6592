"""Auctions: values from bids, and equilibria under new rules."""
