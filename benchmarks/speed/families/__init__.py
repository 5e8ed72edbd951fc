"""The rows of the tables. Each module has `rows(device)`."""
