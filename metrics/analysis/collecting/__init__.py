"""How a wrapper's samples get from an engine's output into its state."""
