"""The steps of `add_keys`: plan the edits, apply them, adapt the warm-up file, and write."""
