"""PySyft's way of calling: methods on torch's own classes. Nothing but the front depends on it."""
