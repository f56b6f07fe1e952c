"""Convert raw records to typed rows, by their column names."""
