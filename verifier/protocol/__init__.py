"""The bytes and rules of wire v0.6.1, as pure functions: no GPU, clock or network."""
