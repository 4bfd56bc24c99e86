"""How the clients' reports become one: in the open, in secret, or with noise."""
