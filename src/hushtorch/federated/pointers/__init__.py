"""Data sets, loaders and averaging for a loop that the user writes on pointers."""
