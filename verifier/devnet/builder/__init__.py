"""A simulated Builder: the objects that it holds, whom it serves, its RPCs and its streams."""
