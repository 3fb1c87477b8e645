"""Rows in, rows out: match columns to a model's inputs, call it, check it and shape its outputs."""
