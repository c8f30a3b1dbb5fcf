"""What the operator key can do. Each action is planned against the chain before anyone confirms it."""
