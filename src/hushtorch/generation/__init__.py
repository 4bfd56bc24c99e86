"""Text generation on shares, with stock Hugging Face models. Read `loop.py` first."""
