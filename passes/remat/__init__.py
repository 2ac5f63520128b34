"""Rematerialization: which values the backward pass recomputes, and which are saved for it."""
