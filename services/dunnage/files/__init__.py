"""Reading and writing fleet files and traces."""
