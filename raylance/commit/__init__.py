"""Commits finished work to a table that others are writing to."""
