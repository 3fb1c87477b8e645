"""TensorFlow Serving's protocol: its messages, a client, and an embedded server."""
