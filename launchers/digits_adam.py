"""Two parties train an MLP with Adam: rank 0 has the images, and rank 1 their labels.

    python launchers/digits_adam.py

The data is Alpaydin and Kaynak's handwritten digits, as scikit-learn ships them. One training loop
serves the secret run and torch's. Only the trained model is ever opened.
"""

import crypten
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.nn import functional

import mpcpack

EPOCHS = 6
BATCH = 128
LEARNING_RATE = 0.02


def logits(weights, images):
    hidden = functional.relu(functional.linear(images, *weights[:2]))
    return functional.linear(hidden, *weights[2:])


def train(weights, images, labels, adam):
    optimizer = adam(weights, lr=LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for some_images, some_labels in zip(images.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(logits(weights, some_images), some_labels).backward()
            optimizer.step()
        scheduler.step()
    return weights


def train_in_secret(start, own):
    images, labels = (crypten.cryptensor(own, src=src, broadcast_size=True) for src in (0, 1))
    weights = [crypten.cryptensor(weight, requires_grad=True) for weight in start]
    return [each.get_plain_text() for each in train(weights, images, labels, crypten.optim.Adam)]


def main():
    parts = train_test_split(*load_digits(return_X_y=True), test_size=0.3, random_state=0)
    images, test_images = (torch.tensor(part).float() / 16 for part in parts[:2])
    labels, test_labels = map(torch.tensor, parts[2:])
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 10))
    start = [weight.detach().clone() for weight in layers.parameters()]

    own = mpcpack.per_rank(images, labels)
    secret = mpcpack.launch(train_in_secret, start, own)[0]
    plain = train(list(layers.parameters()), images, labels, torch.optim.Adam)
    for name, weights in {"secret training": secret, "plaintext torch": plain}.items():
        accuracy = (logits(weights, test_images).argmax(1) == test_labels).float().mean()
        print(f"held-out accuracy, {name}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
