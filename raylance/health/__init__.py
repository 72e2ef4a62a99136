"""Estimates what a table's layout costs its readers, from metadata and index files."""
