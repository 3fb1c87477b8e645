"""What model code and exports share: reading a TensorFlow graph, and the ops that carry a key."""
