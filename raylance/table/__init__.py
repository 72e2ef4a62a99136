"""Access to a Lance table: its manifest, files and table properties."""
