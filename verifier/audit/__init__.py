"""Rechecks of a result that need no key."""
