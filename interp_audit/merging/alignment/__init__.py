"""Function-preserving transforms that put parents into a common basis."""
