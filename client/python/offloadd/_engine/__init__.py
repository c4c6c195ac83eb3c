"""DeepSpeed's `initialize` and its engine."""
