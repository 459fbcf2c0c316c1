"""Three clinics average their models through a server that cannot decrypt them.

Each clinic trains a logistic regression on its own patients, adds Gaussian noise, encrypts the
weights under a mask with CKKS and compresses the rest. The server averages the three with the
public key alone. The data is the Breast Cancer Wisconsin (Diagnostic) set of Wolberg, Street and
Mangasarian, as scikit-learn ships it.

    pip install 'mpcpack[ckks,demo]'
    python launchers/federated_average.py --epsilon 20
"""

from dataclasses import dataclass

import click
import torch
from sklearn.datasets import load_breast_cancer

import mpcpack
from mpcpack.weights import Ckks, Gaussian, Int8, Pipeline, Zstd, average

Batch = tuple[torch.Tensor, torch.Tensor]

FEATURES = 30
PATIENTS = [200, 150, 100]
DELTA = 1e-5
# Only a classifier's direction matters, so clipping it to a norm of 1 costs no accuracy.
SENSITIVITY = 2.0
# The last ten features are each tumour's worst measurements; their weights are kept secret.
MASK = {"weight": torch.arange(FEATURES).unsqueeze(0) >= 20, "bias": True}


@dataclass(frozen=True)
class Outcome:
    upload_bytes: list[int]
    accuracy: float
    plain_accuracy: float


def load_data() -> tuple[list[Batch], Batch]:
    """Each clinic's patients, and the held-out rest."""
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    features, labels = features[order].float(), labels[order].float()
    # Real clinics would agree on a public scale for each measurement.
    training = features[: sum(PATIENTS)]
    features = (features - training.mean(0)) / training.std(0)
    sizes = [*PATIENTS, len(labels) - sum(PATIENTS)]
    *clinics, held_out = zip(features.split(sizes), labels.split(sizes), strict=True)
    return clinics, held_out


def train(patients: Batch) -> torch.nn.Linear:
    features, labels = patients
    model = torch.nn.Linear(FEATURES, 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    for _ in range(50):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(features)[:, 0], labels)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient
    return model


def clinic(patients: Batch, public_key: bytes, epsilon: float, seed: int | None) -> bytes:
    """Runs in each party, and returns all that leaves it."""
    own_seed = None if seed is None else seed + mpcpack.current_party().rank
    codec = Pipeline(
        Gaussian(epsilon, DELTA, SENSITIVITY, seed=own_seed),
        Ckks(public_key, mask=MASK),
        Int8(),
        Zstd(),
    )
    return mpcpack.pack_model(train(patients), torch.zeros(1, FEATURES), codec=codec)


def server(uploads: list[bytes], public_key: bytes) -> bytes:
    return average(uploads, weights=PATIENTS, key=public_key)


def accuracy(scores: torch.Tensor, labels: torch.Tensor) -> float:
    return ((scores[:, 0] > 0) == labels).float().mean().item()


def federate(parties: mpcpack.Parties, epsilon: float, seed: int | None = None) -> Outcome:
    clinics, (features, labels) = load_data()
    key_holder = Ckks()
    public_key = key_holder.public_key

    uploads = parties.run(clinic, mpcpack.per_rank(*clinics), public_key, epsilon, seed)
    model = mpcpack.unpack_model(server(uploads, public_key), key=key_holder.secret_key)

    plain_scores = sum(
        count * train(patients)(features) for count, patients in zip(PATIENTS, clinics, strict=True)
    )
    return Outcome(
        upload_bytes=list(map(len, uploads)),
        accuracy=accuracy(model(features), labels),
        plain_accuracy=accuracy(plain_scores, labels),
    )


@click.command(help=__doc__.partition("\n")[0])
@click.option(
    "--epsilon",
    type=click.FloatRange(0, min_open=True),
    default=20.0,
    show_default=True,
    help="The privacy budget for each clinic's whole model. Less is more private.",
)
@click.option("--seed", type=click.IntRange(0), help="Repeats the noise, which makes it no secret.")
def main(epsilon: float, seed: int | None) -> None:
    with mpcpack.Parties(len(PATIENTS)) as parties:
        outcome = federate(parties, epsilon, seed)
    for rank, (count, size) in enumerate(zip(PATIENTS, outcome.upload_bytes, strict=True)):
        print(f"clinic {rank}: {count} patients, uploaded {size:,} bytes")
    print(f"each upload is ({epsilon:g}, {DELTA:g})-differentially private for the whole clinic")
    print(f"held-out accuracy of the private average: {outcome.accuracy:.1%}")
    print(f"with no noise, encryption or compression: {outcome.plain_accuracy:.1%}")


if __name__ == "__main__":
    main()
