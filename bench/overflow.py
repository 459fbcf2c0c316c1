"""Times a training step with and without the check for overflow, on warm parties with a dealer.

python bench/overflow.py
"""

import statistics
import time

import crypten
import torch

import mpcpack

REPEATS = 7
STEPS = 5


def convolutions():
    nn = crypten.nn
    layers = [nn.Conv2d(1, 8, 5), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8 * 12 * 12, 10))


def perceptron(*sizes):
    nn = crypten.nn
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))


WORK = {
    "MLP 20-16-10, batch 32": (lambda: perceptron(20, 16, 10), (32, 20)),
    "MLP 784-128-10, batch 64": (lambda: perceptron(784, 128, 10), (64, 784)),
    "CNN 28x28, batch 16": (convolutions, (16, 1, 28, 28)),
}


def train(name):
    build, shape = WORK[name]
    model, loss_of = build().encrypt(), crypten.nn.CrossEntropyLoss()
    optimizer = crypten.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    x = crypten.cryptensor(torch.randn(shape))
    labels = crypten.cryptensor(torch.eye(10)[torch.randint(10, shape[:1])])
    start = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(model(x), labels)).backward()
        optimizer.step()
        loss.get_plain_text()
    return (time.perf_counter() - start) / STEPS


def main():
    print(f"{'work':<28}{'unchecked ms':>14}{'checked ms':>12}{'added':>8}")
    with mpcpack.Parties(check_overflow=False) as unchecked, mpcpack.Parties() as checked:
        for name in WORK:
            runs = [[max(p.run(train, name)) for p in (unchecked, checked)] for _ in range(REPEATS)]
            before, after = map(statistics.median, zip(*runs[1:], strict=True))
            print(f"{name:<28}{before * 1e3:>14.1f}{after * 1e3:>12.1f}{after / before - 1:>8.0%}")


if __name__ == "__main__":
    main()
