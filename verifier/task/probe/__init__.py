"""Question an OpenAI-compatible endpoint until its answers say which model it serves."""
