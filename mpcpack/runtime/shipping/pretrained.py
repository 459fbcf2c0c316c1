"""A transformers model enters its class in a table when it is made, which unpickling skips.

Without that entry, the model gives None for its hidden states and attentions.
"""

import copyreg
import pickle
import sys
from typing import Any

_MODULE, _TABLE = "transformers.modeling_utils", "_CAN_RECORD_REGISTRY"


def reduce_pretrained(obj: Any) -> Any:
    """What a pickler's `reducer_override` should give: NotImplemented if this is no such model."""
    library: Any = sys.modules.get(_MODULE)
    if not (hasattr(library, _TABLE) and issubclass(type(obj), library.PreTrainedModel)):
        return NotImplemented
    make, *rest = obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return (_new if make is copyreg.__newobj__ else make), *rest  # type: ignore[attr-defined]


def _new(kind: Any) -> Any:
    getattr(sys.modules[_MODULE], _TABLE).setdefault(str(kind), kind._can_record_outputs)
    return kind.__new__(kind)
