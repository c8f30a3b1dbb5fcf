"""Argument parsing and presentation."""
