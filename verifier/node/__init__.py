"""The daemon: duties, journal, deadlines and metrics."""
