"""Position auctions, as in search advertising."""
