"""One Task: checks, scoring, comparison, assessment and receipt."""
