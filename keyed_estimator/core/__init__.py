"""What every layer shares. Imports neither TensorFlow nor Beam."""
