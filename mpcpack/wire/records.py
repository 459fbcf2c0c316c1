"""What a rank can note down about its messages: a transcript of its view, and a timeline."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpcpack.wire.sites import Site


@dataclass(frozen=True, eq=False)
class Event:
    """One thing that a party saw: a message from `source`, or the value that a step opened."""

    step: int
    kind: str  # "received" or "opened"
    op: str
    source: int | None
    site: Site
    value: Any  # a tensor; a sent object is its pickle, as int8
    public: bool = False  # inside `public_output()`


class Span(NamedTuple):
    label: str
    site: Site
    layer: str | None
    size: int
    start: float
    end: float


def chrome_trace(timelines: Mapping[int, Sequence[Span]]) -> str:
    """The ranks' timelines in the Trace Event format, which Perfetto opens."""
    origin = min((span.start for spans in timelines.values() for span in spans), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, spans in timelines.items():
        track = {"pid": rank + 1, "tid": rank + 1}  # Perfetto takes id 0 for the idle task
        events.append(
            {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}, **track}
        )
        events += [
            {
                "ph": "X",
                "name": span.label,
                "ts": round((span.start - origin) * 1e6, 3),
                "dur": round((span.end - span.start) * 1e6, 3),
                "args": {"line": str(span.site), "layer": span.layer, "bytes": span.size},
                **track,
            }
            for span in spans
        ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
