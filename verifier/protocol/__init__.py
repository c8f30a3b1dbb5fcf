"""The V3 wire's bytes and rules, as pure functions: no GPU, clock or network."""
