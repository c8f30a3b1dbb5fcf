"""A simulated network on the real wire: a Worker, Builders and a chain."""
