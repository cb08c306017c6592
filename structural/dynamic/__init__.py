"""Dynamic discrete choice."""
