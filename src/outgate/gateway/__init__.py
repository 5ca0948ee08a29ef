"""Internal. Starts the parts of a gateway, connects them, and stops them."""
