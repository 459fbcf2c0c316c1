"""What the pretrained jobs share: the roles, the options, and the classifiers' report."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import crypten
import torch

import mpcpack

OWNER, CLIENT = 0, 1
OPTIONS: dict[str, Any] = {"engine": "native", "provider": "TTP"}


def import_transformers() -> Any:
    # CrypTen installs torchvision, which transformers then imports, and which fails to import
    # beside a CPU build of torch. Text needs none of it.
    sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers


def infer(load_model: Callable[[], tuple[Any, Any]], load_inputs: Callable[[], list[Any]]) -> Any:
    """Runs on both parties. Only the owner loads the model, and only the client the inputs."""
    rank = mpcpack.current_party().rank
    model, dummy_input = load_model() if rank == OWNER else (None, None)
    shared = mpcpack.share_model(model, dummy_input, src=OWNER)
    del model

    inputs = load_inputs() if rank == CLIENT else None
    shapes = crypten.communicator.get().broadcast_obj(
        inputs and [list(x.shape) for x in inputs], CLIENT
    )
    started = time.perf_counter()
    inputs = inputs or [torch.zeros(shape) for shape in shapes]
    output = shared(*(crypten.cryptensor(x, src=CLIENT) for x in inputs))
    logits = getattr(output, "logits", output).get_plain_text(dst=CLIENT)
    seconds = time.perf_counter() - started
    return logits, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run_and_report(
    load_model: Callable[[], tuple[Any, Any]],
    load_inputs: Callable[[], list[Any]],
    subjects: Sequence[str],
    name_of: Callable[[int], str],
) -> None:
    """Exits with an error unless every encrypted label is the plaintext one."""
    with torch.no_grad():  # first, so that the parties find the download finished
        output = load_model()[0](*load_inputs())
    expected = getattr(output, "logits", output)
    with mpcpack.Parties(2, **OPTIONS) as parties:
        logits, seconds, memory = zip(*parties.run(infer, load_model, load_inputs), strict=True)
        cost = parties.cost
    assert cost is not None
    labels = logits[CLIENT].argmax(1)
    for subject, label in zip(subjects, labels.tolist(), strict=True):
        print(f"{name_of(label):<12} {subject}")
    matching = int((labels == expected.argmax(1)).sum())
    print(f"\nlabels that match plaintext  {matching} of {len(labels)}")
    print(f"largest logit error          {(logits[CLIENT] - expected).abs().max():.4f}")
    print(f"time                         {seconds[CLIENT]:.1f} s")
    print(f"peak memory of a party       {max(memory) / 2**30:.2f} GiB")
    print(f"rounds                       {cost.rounds:,}")
    print(f"bytes                        {cost.bytes:,}")
    if matching != len(labels):
        raise SystemExit("An encrypted label differs from the plaintext one.")
