"""The chain: queries over REST, and the transactions that we send."""
