"""What all parts of the library share. Nothing here is public."""
