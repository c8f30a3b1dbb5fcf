"""Profiles, manifests, model folders and their hashes, and tokenizers."""
