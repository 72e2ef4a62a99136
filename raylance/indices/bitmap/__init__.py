"""BITMAP and LABEL_LIST indices."""
