"""Built-in models, and those that users name on the command line."""
