"""Architectures that `transformers` builds from a config. Imported only for such a config."""
