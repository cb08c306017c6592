"""First-price sealed-bid auctions."""
