"""The search for a mesh and for each node's sharding strategy."""
