"""MicroVM images. `directory` reads one, and `build` makes one."""
