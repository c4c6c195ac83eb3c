# Layers are kept apart by the visibility of each folder: see docs/architecture.md.
