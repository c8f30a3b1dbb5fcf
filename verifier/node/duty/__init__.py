"""One duty, from a raised hand to its settlement."""
