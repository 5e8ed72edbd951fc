"""What all parts of the library share. Users import nothing from here."""
