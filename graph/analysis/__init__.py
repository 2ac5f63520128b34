"""Graph analyses that do not depend on the mesh."""
