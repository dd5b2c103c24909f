"""The open-loop planner: a tree of predicted beliefs, merged into a lattice once it is wide."""
