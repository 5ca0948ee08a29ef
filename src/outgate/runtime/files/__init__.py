"""The mounts and safe paths from which `runtime.rootfs` builds the files that a cell sees."""
