"""The C library as Python sees it, and the thread that calls it."""
