"""Tables of secret-shared rows, and an analyst's questions of them. Read `table.py` first."""
