"""What a run needs to go on exactly, and how it is put back."""
