"""The steps of `add_keys`: plan, edit the graph and the objects, rewrite warm-up, copy."""
