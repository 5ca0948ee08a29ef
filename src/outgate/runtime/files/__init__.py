"""Builds the files that a cell sees. Start reading at `rootfs`."""
