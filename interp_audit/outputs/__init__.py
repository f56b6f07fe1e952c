"""Reserve an output path, and decide which existing files a result may replace."""
