"""Policies learned from data, and their value."""
