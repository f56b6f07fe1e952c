"""Data sources: files, directories, hub datasets, in-memory tables and the bundled sample."""
