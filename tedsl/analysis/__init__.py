"""What can be known of indices: their ranges, and the maps from a reader's axes to what it reads."""
