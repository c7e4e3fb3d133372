"""The recorder in Python, under a dispatch mode. It needs no compiler, and sees one thread."""
