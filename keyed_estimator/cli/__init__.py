"""The `keyed-estimator` command: one module a subcommand, each a thin call to the library."""
