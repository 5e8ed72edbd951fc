"""One progress bar for the whole job."""
