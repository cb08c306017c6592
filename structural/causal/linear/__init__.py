"""Linear instrumental variables."""
