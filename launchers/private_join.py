"""A clinic and a laboratory join their tables on patient ids. The clinic alone gets statistics.

    python launchers/private_join.py                     writes two example files, and runs on them
    python launchers/private_join.py CLINIC.csv LAB.csv  runs on your own, on one machine
    mpcpack party --roster roster.toml --key own.key launchers/private_join.py OWN.csv

On a roster the clinic is the first party. It has the columns id, sex, bmi and bp, and the
laboratory has id, s5 and progression. Neither learns which patients the two have in common, only
how many rows the other's file has. The example is the diabetes study of Efron, Hastie, Johnstone
and Tibshirani, as scikit-learn ships it, with made-up ids.
"""

import argparse
import csv
import io
import re
import sys
import tempfile
from pathlib import Path

import numpy
import pandas
import torch

import mpcpack
from mpcpack.runtime.environment import shows_progress

CLINIC = ["id", "sex", "bmi", "bp"]
LAB = ["id", "s5", "progression"]
PREDICTORS = ["bmi", "bp", "s5"]
QUARTILES = [0.25, 0.5, 0.75]
FEWEST_PATIENTS = 10  # statistics of fewer would say too much about each
MOST_SEXES = 8
MOST_SQUARES = 1e13  # for a column's sum of squares to fit a secret
BEYOND_ALL = 1e7


class FileError(ValueError):
    pass


def refuse(is_wrong, cells, problem):
    if is_wrong.any():
        line = is_wrong.idxmax()
        raise FileError(f"line {line}: {cells.name} is {cells[line]!r}, {problem}.")


def find_header(lines, columns):
    """The number of lines above the header, the separator, and the header's names."""
    missing = columns
    for above, line in enumerate(lines[:100]):
        for separator in ",;\t|":
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [field.strip().casefold() for field in fields]
            missing = min(missing, [column for column in columns if column not in names], key=len)
            if not missing:
                return above, separator, names
    raise FileError(f"the header must name {', '.join(columns)}, but lacks {', '.join(missing)}.")


def read_cells(path, columns):
    """The columns as text, by line number, and the separator."""
    lines = Path(path).read_text("utf-8-sig").split("\n")
    above, separator, names = find_header(lines, columns)
    if twice := [column for column in columns if names.count(column) > 1]:
        raise FileError(f"the header names {twice[0]} twice.")
    names.append("")  # for a separator at the end of a row
    cells = pandas.read_csv(
        io.StringIO("\n" * above + "\n".join(lines[above:])),
        sep=separator,
        names=range(len(names)),
        skiprows=above,
        skip_blank_lines=False,
        skipinitialspace=True,
        dtype=str,
        na_filter=False,
    ).apply(lambda column: column.str.strip())
    cells.index += above + 1
    cells = cells[(cells != "").any(axis=1)][1:]
    extra = cells[len(names) - 1].rename("an extra field")
    refuse(extra != "", extra, "for which the header has no name. Quote a cell that holds a comma")
    cells = cells[[names.index(column) for column in columns]].set_axis(columns, axis=1)
    for column in columns:
        refuse(cells[column] == "", cells[column], "which is empty. Fill it in or drop the row")
    if cells.empty:
        raise FileError("there are no rows under the header.")
    return cells, separator


def read_ids(cells):
    """A spreadsheet drops leading zeros, so 007 and 7 are taken for one patient."""
    is_rounded = cells.str.fullmatch(r"\d[.,]\d+[eE]\+\d+|\dE\+\d+")
    refuse(is_rounded, cells, "which a spreadsheet has rounded. Export the ids as text")
    is_total = cells.str.fullmatch(r"(grand |sub)?totals?:?|sum", case=False)
    refuse(is_total, cells, "which is no patient. Drop that row")
    ids = cells.str.replace(r"^0*(\d+)(?:[.,]0)?$", r"\1", regex=True).str.casefold()
    refuse(
        ids.duplicated(), cells, "but a file may have each id only once, whatever its zeros or case"
    )
    return ids


def with_decimal_mark(cells, decimal):
    """The numbers, and NaN for a cell that is none if this is the decimal mark."""
    mark, thousands = re.escape(decimal), "[" + ".,".replace(decimal, "") + " '\u00a0\u202f]"
    number = rf"[+-]?(?:[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+|\d*)(?:{mark}\d*)?(?:[eE][+-]?\d+)?"
    cells = cells.str.replace("\u2212", "-")
    plain = cells.str.replace(thousands, "", regex=True).str.replace(decimal, ".")
    return pandas.to_numeric(plain.where(cells.str.fullmatch(number)), errors="coerce").astype(
        float
    )


def read_numbers(cells, separator, decimal):
    """The decimal mark is the one that makes a number of every cell."""
    if decimal is None and separator == ",":
        decimal = (
            None if cells.apply(lambda column: column.str.contains(",")).any(axis=None) else "."
        )
    readings = [cells.apply(with_decimal_mark, decimal=mark) for mark in decimal or ".,"]
    best, *others = sorted(readings, key=lambda reading: reading.isna().sum(axis=0).sum())
    for name in cells:
        refuse(best[name].isna(), cells[name], "which is not a number like the others")
    for name in cells:
        for other in others:
            is_unclear = (best[name] != other[name]) & other.notna().all(axis=None)
            refuse(is_unclear, cells[name], "which may count thousands. Pass --decimal . or ,")
        if not (best[name] ** 2).sum() < MOST_SQUARES:
            raise FileError(f"{name} is too large for its sum of squares. Give it in larger units.")
    return best


def read(path, columns, decimal=None):
    try:
        cells, separator = read_cells(path, columns)
        table = read_numbers(cells.drop(columns=["id", "sex"], errors="ignore"), separator, decimal)
        table["id"] = read_ids(cells["id"])
        if "sex" in cells:
            table["sex"] = (
                cells["sex"].str.replace(r"^0*(\d+)(?:[.,]0+)?$", r"\1", regex=True).str.casefold()
            )
            if table["sex"].nunique() > MOST_SEXES:
                raise FileError(f"sex has more than {MOST_SEXES} codes. Are the columns in order?")
    except UnicodeDecodeError:
        raise FileError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}.") from None
    except (FileError, csv.Error, pandas.errors.ParserError) as error:
        raise FileError(f"{path}: {error}") from None
    return table[columns]


def means_by_sex(rows):
    sums, counts = (
        torch.zeros(MOST_SEXES, dtype=torch.float64).index_add(0, rows["sex"], column.double())
        for column in (rows["progression"], rows.found)
    )
    return torch.stack([counts > 0, sums / counts.clamp(min=1)])


def quartiles(rows, count):
    ordered = torch.where(rows.found, rows["progression"], BEYOND_ALL).msort()
    places = (count - 1) * torch.tensor(QUARTILES, dtype=torch.float64)
    low, high = ordered[torch.stack([places.floor(), places.ceil()]).long()]
    return torch.lerp(low, high, places.frac())


def regression(rows, count, is_enough):
    table = torch.stack([rows[name] for name in [*PREDICTORS, "progression"]], dim=1)
    centre = table.sum(0) / count
    centred = (table - centre) * rows.found[:, None]
    x, y = centred[:, :-1], centred[:, -1]
    slopes = torch.linalg.solve(x.T @ x + ~is_enough * torch.eye(len(PREDICTORS)), x.T @ y)
    return torch.cat([centre[-1:] - centre[:-1] @ slopes, slopes])


def show(step):
    if shows_progress():
        print(step, file=sys.stderr)


def job(table):
    """Runs on every party, with its own table. Returns the clinic's report, and None elsewhere."""
    is_clinic = mpcpack.current_party().rank == 0
    if is_clinic:  # only the clinic knows what its codes stand for
        numbers, sexes = pandas.factorize(table["sex"], sort=True)
        table = table.assign(sex=numbers)
    show("[1/4] joining")
    rows = mpcpack.join_tables(table, on="id")
    count = rows.found.sum().clamp(min=1)
    is_enough = count >= FEWEST_PATIENTS
    show("[2/4] grouping")
    results = [means_by_sex(rows)]
    show("[3/4] sorting, for the quartiles")
    results.append(quartiles(rows, count))
    show("[4/4] fitting")
    results.append(regression(rows, count, is_enough))
    opened = [(result * is_enough).get_plain_text(dst=0) for result in results]
    if not is_clinic:
        return None
    (is_present, means), quarters, slopes = (each.tolist() for each in opened)
    if not any(is_present):
        return {}
    return {
        **{f"mean, sex {sex}": means[at] for at, sex in enumerate(sexes) if is_present[at]},
        **{f"quartile {level}": value for level, value in zip(QUARTILES, quarters, strict=True)},
        **dict(
            zip(["intercept", *(f"slope of {name}" for name in PREDICTORS)], slopes, strict=True)
        ),
    }


def with_pandas(clinic, lab):
    table = clinic.merge(lab, on="id")
    design = table[PREDICTORS].assign(intercept=1)[["intercept", *PREDICTORS]]
    return [
        *table.groupby("sex")["progression"].mean(),
        *table["progression"].quantile(QUARTILES),
        *numpy.linalg.lstsq(design, table["progression"], rcond=None)[0],
    ]


def write_examples(folder):
    from sklearn.datasets import load_diabetes

    table = load_diabetes(as_frame=True, scaled=False).frame.astype({"sex": int})
    table = table.rename(columns={"target": "progression"})
    numbers = numpy.random.default_rng(0).choice(10**9, len(table), replace=False)
    table["id"] = [f"P-{number:09}" for number in numbers]
    files = Path(folder, "clinic.csv"), Path(folder, "lab.csv")
    table[CLINIC].sample(400, random_state=1).to_csv(files[0], index=False)
    table[LAB].sample(360, random_state=2).to_csv(files[1], index=False)
    return files


def print_report(report, expected=None):
    if not report:
        print(f"The files have fewer than {FEWEST_PATIENTS} patients in common.")
        return
    print(f"{'progression':18}{'secret':>12}" + f"{'pandas':>12}" * bool(expected))
    for at, (name, value) in enumerate(report.items()):
        print(f"{name:18}{value:12.4f}" + (f"{expected[at]:12.4f}" if expected else ""))


def main(files, decimal):
    try:
        rank = mpcpack.current_party().rank
    except RuntimeError:
        rank = None
    if rank is None and len(files) in (0, 2):
        with tempfile.TemporaryDirectory() as scratch:
            paths = files or write_examples(scratch)
            tables = [read(*pair, decimal) for pair in zip(paths, (CLINIC, LAB), strict=True)]
        report = mpcpack.launch(job, mpcpack.per_rank(*tables))[0]
        print_report(report, report and with_pandas(*tables))
    elif rank is not None and (rank > 1 or len(files) in (1, 2)):
        table = read(files[rank % len(files)], (CLINIC, LAB)[rank], decimal) if rank < 2 else None
        if (report := job(table)) is not None:
            print_report(report)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*")
    parser.add_argument("--decimal", choices=".,", help="the decimal mark, where a file is unclear")
    try:
        main(**vars(parser.parse_args()))
    except FileError as error:
        sys.exit(str(error))
