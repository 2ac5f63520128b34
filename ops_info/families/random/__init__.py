"""Random number generation, and other tensors computed from element indices."""
