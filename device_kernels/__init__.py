"""Code that runs on a device, and its work counts. It does not depend on sharding rules."""
