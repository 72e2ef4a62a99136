"""The merge job."""
