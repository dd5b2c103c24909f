"""One time slice as a Forney factor graph: its nodes, its schedule and the sweeps that run it."""
