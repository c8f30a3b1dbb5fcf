"""A simulated chain: its rules as a state machine, and the REST gateway in front of it."""
