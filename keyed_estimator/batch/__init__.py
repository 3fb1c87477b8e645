"""The batch job as plain functions, and the Beam transforms over them."""
