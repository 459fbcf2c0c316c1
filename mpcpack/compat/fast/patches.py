"""The speed-ups. Each leaves every share, message and generator state as CrypTen would."""

from mpcpack.compat.patching import replace, speed_up


@speed_up
def config_lookups() -> None:
    """Every attribute of a CrypTensor reads a setting, and OmegaConf is slow to answer."""
    from crypten.config.config import CrypTenConfig

    from mpcpack.compat.fast import config

    replace(CrypTenConfig, "__getattribute__", lambda _: config.getattribute)
    replace(CrypTenConfig, "temp_override", lambda _: config.temp_override)


@speed_up
def tensor_overhead() -> None:
    """Each operation shares an empty list to make its result, and looks up dozens of attributes."""
    import crypten
    from crypten.common import tensor_types
    from crypten.encoder import FixedPointEncoder

    from mpcpack.compat.fast import tensors

    replace(crypten.CrypTensor, "__getattribute__", tensors.getattribute)
    replace(crypten.mpc.MPCTensor, "clone", lambda _: tensors.clone)
    replace(crypten.mpc.MPCTensor, "shallow_copy", lambda _: tensors.shallow_copy)
    replace(FixedPointEncoder, "__init__", tensors.encoder_init)
    replace(tensor_types, "_is_type_tensor", tensors.has_dtype_among)


@speed_up
def compiled_loops() -> None:
    """torch's int64 matrix product keeps no sums in registers."""
    from mpcpack.compat.fast import kernels

    kernels.enter_native_kernels()


@speed_up
def beaver_triples() -> None:
    """Ranks other than 0 multiply out a whole triple and throw it away."""
    from crypten.mpc.provider import TrustedFirstParty, TrustedThirdParty, TTPServer

    from mpcpack.compat.fast import providers

    replace(TrustedFirstParty, "generate_additive_triple", providers.first_party_triple)
    replace(TrustedFirstParty, "generate_binary_triple", providers.first_party_binary_triple)
    replace(TrustedFirstParty, "square", providers.first_party_square)
    replace(TrustedThirdParty, "generate_additive_triple", providers.third_party_triple)
    replace(TTPServer, "additive", providers.dealer_triple)


@speed_up
def ring_products() -> None:
    """Beaver's protocol uses three products where two do, on a kernel that is often slow."""
    from crypten.mpc.primitives import ArithmeticSharedTensor, beaver

    from mpcpack.compat.fast import arithmetic

    replace(beaver, "__beaver_protocol", arithmetic.beaver_product)
    replace(beaver, "square", arithmetic.beaver_square)
    replace(ArithmeticSharedTensor, "_arithmetic_function", arithmetic.arithmetic_function)


@speed_up
def binary_adder() -> None:
    """Every gate in a comparison copies its operands twice."""
    from crypten.mpc.primitives import BinarySharedTensor, beaver, circuit

    from mpcpack.compat.fast import binary

    replace(beaver, "AND", binary.and_gate)
    replace(BinarySharedTensor, "__and__", binary.and_gate)
    replace(BinarySharedTensor, "__xor__", binary.xor_gate)
    replace(circuit, "__SPK_circuit", binary.carry_tree)


@speed_up
def submodule_search() -> None:
    """To send a function that names torch, cloudpickle goes through thousands of modules."""
    from cloudpickle import cloudpickle

    from mpcpack.compat.fast import submodules

    replace(cloudpickle, "_find_imported_submodules", lambda _: submodules.named_in)
