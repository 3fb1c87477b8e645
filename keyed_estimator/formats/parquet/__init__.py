"""Parquet."""


def is_parquet(head: bytes) -> bool:
    """Returns whether a file starts with Parquet's magic word and a page or footer."""
    return head.startswith(b"PAR1\x15")
