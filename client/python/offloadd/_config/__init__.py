"""DeepSpeed's config file. Nothing here imports torch for an ordinary config."""
