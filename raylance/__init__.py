"""Optimize Lance tables in place, on Ray."""
