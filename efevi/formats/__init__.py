"""Files that efevi reads and writes."""
