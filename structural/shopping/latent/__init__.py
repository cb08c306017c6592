"""What the models of baskets and of places share: their bound, their fitted tables, and users' habits."""
