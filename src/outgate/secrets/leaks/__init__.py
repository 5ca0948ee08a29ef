"""The leak guard: which values and token formats must not leave a cell, and how they are found."""
