"""The back ends that can run a cell: Linux namespaces, gVisor and microVMs."""
