"""A cell's network, whose only route is the gateway."""
