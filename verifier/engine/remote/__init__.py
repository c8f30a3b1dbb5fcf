"""Engines outside this process: a supervised child, and replicas on Ray."""
