"""The namespace and gVisor back ends, and the parts that they share with the microVM back end in `vm`."""
