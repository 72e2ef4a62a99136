"""BTREE indices."""
