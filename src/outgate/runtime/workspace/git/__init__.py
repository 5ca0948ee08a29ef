"""Git's files and settings, read without trusting them, and what git needs in a cell."""
