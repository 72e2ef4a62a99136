"""Index codecs: one module for each family of index files, behind one protocol."""
