"""TensorFlow Serving's messages, in JSON and protobuf, as both client and server use them."""
