"""A clinic and a laboratory join their tables on patient ids, and open only statistics.

    python launchers/private_join.py                     writes two example files, and runs on them
    python launchers/private_join.py CLINIC.csv LAB.csv  runs on your own, with the same columns

The example is the diabetes study of Efron, Hastie, Johnstone and Tibshirani, as scikit-learn ships
it, with made-up ids. Each file lacks some of the patients. Neither party learns which ones the two
have in common, only how many rows the other's file has. Every id meets every other, which suits up
to a few thousand rows.
"""

import sys
import tempfile
from pathlib import Path

import crypten
import numpy
import pandas
import torch
from sklearn.datasets import load_diabetes
from torch.nn import functional

import mpcpack

CLINIC = ["id", "sex", "bmi", "bp"]
LAB = ["id", "s5", "progression"]
PREDICTORS = ["bmi", "bp", "s5"]
SEXES = 2  # coded as 1 and 2
QUARTILES = [0.25, 0.5, 0.75]
BEYOND_ALL = 1e6


def statistics(clinic, lab):
    """Takes plain tensors or secret ones. A row without a match stays, with a weight of zero."""
    matches = (clinic[:, :1] == lab[:, 0]).to(lab.dtype)
    found, results = matches.sum(1), matches @ lab[:, 1:]
    count, progression = found.sum(), results[:, 1]

    groups = functional.one_hot(clinic[:, 1].long() - 1, SEXES) * found[:, None]
    means = progression @ groups / groups.sum(0)

    ordered = torch.where(found > 0, progression, BEYOND_ALL).sort().values
    places = (count - 1) * torch.tensor(QUARTILES, dtype=lab.dtype)
    quartiles = torch.lerp(ordered[places.long()], ordered[places.ceil().long()], places.frac())

    table = torch.cat([clinic[:, 2:] * found[:, None], results], dim=1)
    centre = table.sum(0) / count
    centred = (table - centre) * found[:, None]
    x, y = centred[:, :-1], centred[:, -1]
    slopes = torch.linalg.solve(x.T @ x, x.T @ y)
    intercept = centre[-1:] - centre[:-1] @ slopes
    return {"means": means, "quartiles": quartiles, "regression": torch.cat([intercept, slopes])}


def read(path, columns):
    table = pandas.read_csv(path, usecols=columns)[columns]
    if table.isna().any(axis=None) or table["id"].duplicated().any():
        raise ValueError(f"{path} must have no empty cell, and each id only once.")
    return torch.tensor(table.to_numpy(dtype=float))


def job(path):
    """Runs on both parties. Each reads only its own file."""
    own = read(path, [CLINIC, LAB][mpcpack.current_party().rank])
    clinic, lab = (crypten.cryptensor(own, src=src, broadcast_size=True) for src in (0, 1))
    return {name: value.get_plain_text() for name, value in statistics(clinic, lab).items()}


def with_pandas(clinic_file, lab_file):
    table = pandas.read_csv(clinic_file).merge(pandas.read_csv(lab_file), on="id")
    design = table[PREDICTORS].assign(intercept=1)[["intercept", *PREDICTORS]]
    return {
        "means": table.groupby("sex")["progression"].mean().to_numpy(),
        "quartiles": table["progression"].quantile(QUARTILES).to_numpy(),
        "regression": numpy.linalg.lstsq(design, table["progression"], rcond=None)[0],
    }


def write_examples(folder):
    table = load_diabetes(as_frame=True, scaled=False).frame
    table = table.rename(columns={"target": "progression"})
    table["id"] = numpy.random.default_rng(0).choice(10**9, len(table), replace=False)
    files = Path(folder, "clinic.csv"), Path(folder, "lab.csv")
    table[CLINIC].sample(400, random_state=1).to_csv(files[0], index=False)
    table[LAB].sample(360, random_state=2).to_csv(files[1], index=False)
    return files


def main(files):
    secret = mpcpack.launch(job, mpcpack.per_rank(*files), engine="native", provider="TTP")[0]
    for name, expected in with_pandas(*files).items():
        print(f"{name:11} secret", *(f"{value:10.4f}" for value in secret[name]))
        print(f"{'':11} pandas", *(f"{value:10.4f}" for value in expected))


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or write_examples(scratch))
