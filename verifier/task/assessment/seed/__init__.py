"""Replaying a seed. Given the noise that it fixes, a sampled token is as checkable as a greedy one."""
