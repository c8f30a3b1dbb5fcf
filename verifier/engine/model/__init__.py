"""The packed decoder: a checkpoint's weights and one forward pass over packed rows."""
