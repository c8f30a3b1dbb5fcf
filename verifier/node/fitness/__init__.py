"""Whether the node may take a new duty, and the upkeep that keeps it so."""
