"""The optimize job."""
