"""CrypTen's autograd, held to torch's answers. `patches/training.py` installs it."""
