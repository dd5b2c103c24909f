"""`efevi.solve` beside SARSOP, and beside the agents that plan as they go."""
