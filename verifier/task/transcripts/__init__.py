"""Transcripts from any provider: reading them, judging them, and fitting bounds to them."""
