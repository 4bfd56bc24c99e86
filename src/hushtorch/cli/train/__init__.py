"""`hushtorch train` and `hushtorch infer`."""
