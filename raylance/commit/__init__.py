"""The rules under which finished work enters a table that others are writing to."""
