"""What `pack` reads: folders, archives, tables and arrays, each as a list of items."""
