"""Select and train the gates of a controller."""
