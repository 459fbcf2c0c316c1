"""The plugin's side in pytest's own process."""

import lazy_loader

__getattr__ = lazy_loader.attach(
    __name__, ["examples", "marker", "patches", "running", "summary", "verdicts"]
)[0]
