"""Training and inference on plain, fixed-point or shared tensors.

`fitting.py` has `fit` and `predict`. `fit` and `hushtorch train` each set up the `Loop` in
`loop.py`, on the `BatchSource` in `samples.py`. For a dict of tensors, `dict_source.py` has the
rows and `dict_task.py` the loss.
"""
