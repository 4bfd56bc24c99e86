"""Tables whose rows are secret-shared, and an analyst's questions of them. Read `table.py` first."""
