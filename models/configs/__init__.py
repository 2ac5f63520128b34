"""Reading the fields of a Hugging Face `config.json` as transformers does."""
