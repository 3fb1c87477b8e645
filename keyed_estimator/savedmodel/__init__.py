"""An export: describe it, add keys to it, and run it."""
