"""What every answer shares: summaries, intervals, plots and the door to ArviZ."""
