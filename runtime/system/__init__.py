"""What the program needs of its machine: cores, memory and files that are written whole."""
