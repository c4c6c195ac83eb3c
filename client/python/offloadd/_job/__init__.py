"""An open job of the library, in terms of torch parameters."""
