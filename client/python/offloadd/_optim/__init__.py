"""The torch optimizers."""
