"""Three parties, each with its own columns of a data set, train a logistic regression encrypted.

    python launchers/logistic_regression.py                      all here, with a dealer
    mpcpack party --roster ... launchers/logistic_regression.py  one party on each host

The data is the Breast Cancer Wisconsin (Diagnostic) set of Wolberg, Street and Mangasarian, as
scikit-learn ships it. Rank 0 also holds the labels. Only the trained model is ever opened.
"""

import crypten
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import mpcpack

EPOCHS = 30
LEARNING_RATE = 1.0


def load_data() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    parts = train_test_split(*load_breast_cancer(return_X_y=True), test_size=0.3, random_state=0)
    train, test, train_labels, test_labels = (torch.tensor(part).float() for part in parts)
    mean, deviation = train.mean(0), train.std(0)  # by column, so each party could do its own
    return (train - mean) / deviation, (test - mean) / deviation, train_labels, test_labels


def train_encrypted(columns: torch.Tensor, labels: torch.Tensor | None, widths: list[int]) -> bytes:
    """Runs on every party, with that party's columns."""
    rank, rows = mpcpack.current_party().rank, len(columns)

    def share(own: torch.Tensor | None, width: int, src: int) -> crypten.CrypTensor:
        return crypten.cryptensor(own if rank == src else torch.zeros(rows, width), src=src)

    features = crypten.cat([share(columns, width, src) for src, width in enumerate(widths)], dim=1)
    targets = share(labels, 1, src=0)

    model = crypten.nn.Linear(sum(widths), 1)
    start_at_zero(model)
    model.encrypt()
    # The gradient does not need the loss's value, which takes costly logarithms.
    criterion = crypten.nn.BCEWithLogitsLoss(skip_forward=True)
    optimizer = crypten.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for epoch in range(1, EPOCHS + 1):
        model.zero_grad()
        criterion(model(features), targets).backward()
        optimizer.step()
        if epoch % 5 == 0:
            crypten.print(f"epoch {epoch:2}/{EPOCHS}  {'#' * epoch}")
    return mpcpack.pack_values(model.decrypt())


def train_plain(features: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    model = torch.nn.Linear(features.shape[1], 1)
    start_at_zero(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(features), labels).backward()
        optimizer.step()
    return model


def start_at_zero(model: torch.nn.Module | crypten.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.data.zero_()


def accuracy(logits: torch.Tensor, labels: torch.Tensor) -> float:
    return ((logits.flatten() > 0) == labels).float().mean().item()


def main() -> None:
    train, test, train_labels, test_labels = load_data()
    labels = train_labels.unsqueeze(1)
    try:
        party = mpcpack.current_party()
    except RuntimeError:
        party = None
    columns = train.tensor_split(party.world_size if party else 3, dim=1)
    widths = [own.shape[1] for own in columns]

    if party:
        packed = train_encrypted(columns[party.rank], labels if party.rank == 0 else None, widths)
    else:
        print(f"3 parties hold {widths} columns of the same {len(train)} patients")
        inputs = mpcpack.per_rank(*columns), mpcpack.per_rank(labels, None, None)
        packed, *_ = mpcpack.launch(train_encrypted, *inputs, widths, world_size=3)

    model = mpcpack.unpack_values(packed, model=crypten.nn.Linear(train.shape[1], 1))
    print(f"held-out accuracy, encrypted training: {accuracy(model(test), test_labels):.1%}")
    plain = train_plain(train, labels)
    print(f"held-out accuracy, plaintext torch:    {accuracy(plain(test), test_labels):.1%}")


if __name__ == "__main__":
    main()
