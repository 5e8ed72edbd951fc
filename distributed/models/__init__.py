"""Models that are copied to every rank."""
