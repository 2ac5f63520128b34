"""Plans several functions with one layout for their shared arguments."""
