"""Stacks equal, independent subgraphs, so that each can run unsharded on a different device."""
