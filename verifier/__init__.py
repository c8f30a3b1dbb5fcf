"""A Verifier node for the TrueOpen inference network."""
