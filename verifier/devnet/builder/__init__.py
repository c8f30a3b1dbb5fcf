"""A simulated Builder: the objects that it holds, whom it serves, and its six RPCs."""
