"""Three planners on one set of nodes, and the one call that runs them."""
