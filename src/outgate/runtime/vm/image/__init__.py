"""What a microVM boots: `directory` reads an image, and `build` makes one."""
