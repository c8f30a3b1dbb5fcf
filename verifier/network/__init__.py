"""Clients for Builders, the chain and the bus, and the keys they sign with."""
