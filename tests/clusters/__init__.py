"""Jobs of several nodes, all on loopback."""
