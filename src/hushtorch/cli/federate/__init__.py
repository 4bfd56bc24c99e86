"""`hushtorch federate`: a federated run, simulated or over the owners' workers."""
