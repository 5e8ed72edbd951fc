"""What every metric is built on: its feed and state, groups and arithmetic, and the tie to ignite."""
