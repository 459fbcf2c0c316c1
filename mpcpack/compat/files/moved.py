"""Where to find what earlier releases pickled under another name. Only the loaders ask."""

# Below mpcpack: an old module, or one name of it, and the new one.
_MOVED = {
    "compat.fixed.torch_calls": "compat.calls.torch_calls",
    "models.documents": "models.storage.documents",
    "models.program:Step": "models.program:Operation",
    "models.weights": "models.weight_modules",
    "numerics.agreement": "numerics.comparison.agreement",
    "numerics.comparison": "numerics.comparison.comparing",
    "numerics.monitor": "numerics.ranges.monitor",
    "numerics.program": "numerics.comparison.program",
    "numerics.quantized.circuit": "circuits.circuit",
    "numerics.quantized.dual": "circuits.dual",
    "numerics.quantized.fhe": "circuits.fhe",
    "numerics.quantized.graph": "circuits.graph",
    "numerics.quantized.graph:Step": "circuits.graph:Instruction",
    "numerics.quantized.mpc": "circuits.mpc",
    "numerics.quantized.quantizer": "circuits.quantizer",
    "numerics.ranges.records": "runtime.ranges.findings",
    "numerics.ranges.records:Range": "numerics.ranges.range_log:Range",
    "numerics.recommendation": "numerics.comparison.recommendation",
    "numerics.records": "runtime.ranges.findings",
    "numerics.records:Place": "runtime.ranges.findings:CallSite",
    "numerics.records:Range": "numerics.ranges.range_log:Range",
    "numerics.simulation": "numerics.comparison.comparing",
    "runtime.shipping": "runtime.shipping.calls",
    "runtime.shipping:_PerRank": "runtime.shipping.calls:PerRank",
    "vocabulary.optimizers": "torch_ops.optimizers",
    "weights.pipeline:decode": "weights.chain:decode",
}


def current_name(module: str, name: str) -> tuple[str, str]:
    package, _, old = module.partition(".")
    if package != "mpcpack":
        return module, name
    new_module, _, new_name = _MOVED.get(f"{old}:{name}", _MOVED.get(old, old)).partition(":")
    return f"mpcpack.{new_module}".rstrip("."), new_name or name
