"""The repairs to loading files, and objects from other parties."""

from functools import partial

from mpcpack.compat.patching import repair, replace


@repair
def restricted_unpickler() -> None:
    """It refused dtypes, devices and most layers, and did not check what a pickle calls."""
    from crypten.common import serial

    from mpcpack.compat.files import old_checkpoints, unpickling

    load_storage = partial(old_checkpoints.load, kind=unpickling.PeerUnpickler)
    replace(serial, "_safe_legacy_load", lambda _: load_storage)
    replace(serial, "restricted_loads", lambda _: unpickling.loads_from_peer)


@repair
def load() -> None:
    """torch.load refuses what crypten.save wrote, unless the file may run any code."""
    import crypten

    from mpcpack.compat.files import loading

    replace(crypten, "load", loading.load)


@repair
def load_from_party() -> None:
    """It sent a model's buffers and other tensors in the clear, and could not read model files."""
    import crypten

    from mpcpack.compat.files import loading

    replace(crypten, "load_from_party", loading.load_from_party)


@repair
def load_state_dict() -> None:
    """It skipped buffers, so a restored model lost its BatchNorm statistics."""
    import crypten

    from mpcpack.compat.files import loading

    replace(crypten.nn.Module, "_load_from_state_dict_crypten", loading.load_buffers)


@repair
def tuple_cache() -> None:
    """A saved cache did not load; trace_once, list options and a used-up cache crashed."""
    from crypten.mpc.provider.provider import TupleProvider

    from mpcpack.compat.files import tuple_cache

    for kind in ("request", "tuple"):
        cache, path_method = f"{kind}_cache", f"_get_{kind}_path"
        replace(TupleProvider, path_method, tuple_cache.file_path)
        replace(TupleProvider, f"_load_{kind}s", partial(tuple_cache.loader, cache, path_method))
    replace(TupleProvider, "trace_once", lambda _: tuple_cache.trace_once)
    replace(TupleProvider, "__getattribute__", tuple_cache.serve_requests)
