"""Runs a cell in a microVM, under QEMU or Firecracker."""
