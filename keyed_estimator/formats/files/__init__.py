"""Whole files as rows, such as a folder of images."""
