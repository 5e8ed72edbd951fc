"""What all handlers know of an Engine, and how they take their turns on it."""
