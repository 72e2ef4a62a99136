"""Access to a Lance table: its manifest, files and our records in it."""
