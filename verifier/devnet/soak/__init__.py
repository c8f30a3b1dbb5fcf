"""A seeded run of real node processes through faults."""
