"""The checked exchange between the ranks of a group."""
