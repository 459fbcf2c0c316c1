"""CrypTen's autograd, held to torch's answers. `compat/training.py` installs it."""
