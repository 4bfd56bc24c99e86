"""DP-SGD under encryption. `sums.py` and `sampling.py` hold all that its guarantee rests on.

Note [Private training]
The rows reach the result only through `sums.py`, which bounds each row's part and adds noise. What
comes before it must keep the rows apart, and may otherwise compute anything, overflows included.
What comes after it only processes noisy sums. An alarm would go around the noise, so every op runs
unchecked, and divergence is found from the noisy sums too.
"""
