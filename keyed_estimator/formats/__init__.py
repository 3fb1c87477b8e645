"""Split, read and write files of rows. Is handed open files, and knows no model."""
