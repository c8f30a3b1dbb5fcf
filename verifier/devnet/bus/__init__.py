"""The bus: a real nats-server, the login in front of it, and what the Builders do on it."""
