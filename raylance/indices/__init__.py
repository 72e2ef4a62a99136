"""Reads, merges, remaps and builds index segments. `kinds` says what each kind of index is."""
