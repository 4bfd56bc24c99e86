"""How parties talk. Read from the top down:

messages.py       Every message, with its fields. `names.py` has the coordinator's name in them.
frames.py         A message with its tensors, and the limits on both.
base.py           The `Transport` interface, which matches replies to steps.
tls_transport.py  One party's links to all the others, with heartbeats.
link.py           Frames over one TLS connection. `rekeying.py` renews its keys.
reader.py         From the bytes that arrive to frames.
tls.py            Certificates, and making a connection.
"""
