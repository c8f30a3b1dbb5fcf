"""What the protocol's metrics do not ask: the prompt, the sampling, the whole top K and the ending."""
