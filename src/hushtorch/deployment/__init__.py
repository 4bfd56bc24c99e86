"""Workers on other machines: their configs and keys, the server, and connecting to it."""
