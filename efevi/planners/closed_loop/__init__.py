"""Plans that react to what they will see, on a lattice of posterior beliefs."""
