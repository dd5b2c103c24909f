"""Plans at horizons that cannot be enumerated, judged by references that share no code with efevi."""
