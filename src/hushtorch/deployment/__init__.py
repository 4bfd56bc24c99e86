"""Workers on other machines: `hushtorch worker`, and `sy.connect`, which reaches it.

Start with `connection.py`, the script's side. At the worker, `server.py` accepts a connection,
`listener.py` authenticates it with TLS and `handshake.py`, and `session.py` serves it in a forked
process. `peering.py` links that session to those on other workers. `hosting.py` loads the owner's
data, which `policy` guards. `routes.py` dials a worker, directly or through `relay.py`, which
connects parties that only dial out. The other modules read configs and keys.
"""
