"""What goes around a model and its training loop: DataParallel and the watch for SIGTERM."""
