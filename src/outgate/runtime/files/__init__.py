"""Internal. The parts from which `outgate.runtime.files.rootfs` builds the files that a cell sees."""
