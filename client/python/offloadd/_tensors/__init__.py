"""What the other packages need to know about torch tensors. Nothing here uses the daemon."""
