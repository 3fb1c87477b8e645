"""Apache Beam: the file job's executor, and the transforms for pipelines of your own."""
