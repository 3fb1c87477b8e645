"""Keys in model code: a head wrapper, an estimator wrapper and a receiver wrapper."""
