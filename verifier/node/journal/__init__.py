"""What the node stores, so that a restart resends and never signs anew."""
