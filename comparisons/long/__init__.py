"""Plans at horizons past enumeration, judged by references that share no code with efevi."""
