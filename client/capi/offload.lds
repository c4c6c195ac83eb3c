{ global: offload_*; local: *; };
