"""Is this node fit for duty? Beside a running node it only looks."""
