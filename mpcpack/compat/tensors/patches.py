"""The repairs to CrypTen's tensors. Each changes only what crashed or was wrong."""

from mpcpack.compat.patching import repair, replace


@repair
def plaintext_batchnorm() -> None:
    """A decrypted BatchNorm did not run, and in evaluation mode it kept an encrypted part."""
    from crypten.nn.module import _BatchNorm

    from mpcpack.compat.tensors import operations

    replace(_BatchNorm, "encrypt", operations.decrypt_inverse_variance)
    replace(_BatchNorm, "forward", operations.normalize_plaintext)


@repair
def ring_limits() -> None:
    """NaN was shared as 0 or nonsense, like a value or a product that the ring cannot hold."""
    from crypten.encoder import FixedPointEncoder
    from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

    from mpcpack.compat.tensors import limits

    replace(FixedPointEncoder, "encode", limits.only_what_fits)
    replace(ArithmeticSharedTensor, "square_", limits.room_for_square)
    for kind in (ArithmeticSharedTensor, BinarySharedTensor):
        replace(kind, "__init__", limits.only_the_owner_refuses)


@repair
def encoding() -> None:
    """NumPy floats lost their fractions, float16 overflowed, and large integers were rounded."""
    from crypten.encoder import FixedPointEncoder
    from crypten.mpc.primitives import ArithmeticSharedTensor

    from mpcpack.compat.tensors import encoding

    replace(FixedPointEncoder, "encode", encoding.encode)
    replace(ArithmeticSharedTensor, "__init__", encoding.share_large_integers)


@repair
def decoding() -> None:
    """A negative value just above a whole number came out too low by 1."""
    from crypten.encoder import FixedPointEncoder

    from mpcpack.compat.tensors import encoding

    replace(FixedPointEncoder, "decode", encoding.decode)


@repair
def mixed_precision_arithmetic() -> None:
    """Products had the wrong scale, sums rescaled an operand, and 0.5 * (x > 0) was 0."""
    from crypten.mpc import MPCTensor
    from crypten.mpc.primitives import ArithmeticSharedTensor

    from mpcpack.compat.tensors import precision

    replace(ArithmeticSharedTensor, "_arithmetic_function", precision.arithmetic)
    replace(ArithmeticSharedTensor, "avg_pool2d", precision.average_pool)
    replace(MPCTensor, "div", precision.divide)


@repair
def mixed_precision_comparisons() -> None:
    """Comparisons, and so max, relu and the rest, were right only at the default precision."""
    from crypten.mpc import MPCTensor
    from crypten.mpc.primitives import converters

    from mpcpack.compat.tensors import precision

    replace(MPCTensor, "_ltz", precision.comparison)
    replace(MPCTensor, "_eqz_2PC", precision.comparison)
    replace(MPCTensor, "max_pool2d", precision.max_pool)
    replace(converters, "_B2A", precision.binary_to_arithmetic)


@repair
def mixed_precision_writes() -> None:
    """cat, stack, pad, scatter and assignment copied shares without regard to their scales."""
    from crypten.mpc import MPCTensor
    from crypten.mpc.primitives import ArithmeticSharedTensor

    from mpcpack.compat.tensors import precision

    for name in ("cat", "stack"):
        replace(ArithmeticSharedTensor, name, precision.join)
    for name in ("index_add_", "scatter_add_", "scatter_"):
        replace(ArithmeticSharedTensor, name, precision.accumulate)
    replace(ArithmeticSharedTensor, "pad", precision.pad)
    replace(ArithmeticSharedTensor, "copy_", precision.copy)
    replace(ArithmeticSharedTensor, "__setitem__", precision.set_shared_item)
    replace(MPCTensor, "__setitem__", precision.set_public_item)


@repair
def broadcast_sums() -> None:
    """After adding a larger public tensor, writing to the sum failed on every rank but 0."""
    from crypten.mpc.primitives import ArithmeticSharedTensor

    from mpcpack.compat.tensors import operations

    replace(ArithmeticSharedTensor, "_arithmetic_function", operations.writable_sum)


@repair
def numpy_operands() -> None:
    """A NumPy operand was refused on the right, and on the left gave an array of objects."""
    import crypten
    from crypten.mpc.primitives import ArithmeticSharedTensor

    from mpcpack.compat.tensors import encoding

    crypten.CrypTensor.__array_ufunc__ = None  # NumPy then defers to __radd__ and its kin
    replace(ArithmeticSharedTensor, "_arithmetic_function", encoding.accepting_numpy)
    replace(crypten.mpc.MPCTensor, "div", encoding.accepting_numpy)
    replace(crypten.gradients, "_ensure_tensor", encoding.as_operand)


@repair
def odd_powers() -> None:
    """pow raised the cube to (p - 1) / 2 for an odd p, so 2 to the fifth was 64."""
    import crypten

    from mpcpack.compat.tensors import operations

    replace(crypten.CrypTensor, "pow", operations.power)


@repair
def scalar_division() -> None:
    """A tensor with no dimensions could not be divided by a public fraction."""
    from crypten.mpc.primitives import ArithmeticSharedTensor

    from mpcpack.compat.tensors import operations

    replace(ArithmeticSharedTensor, "div_", operations.divide_scalar)


@repair
def reduction_options() -> None:
    """var took unbiased the wrong way round, and it and other reductions misread dimensions."""
    import crypten
    from crypten import gradients

    from mpcpack.compat.tensors import reductions

    replace(crypten.CrypTensor, "var", reductions.variance)
    replace(gradients.AutogradVariance, "forward", reductions.recorded_variance)
    replace(gradients.AutogradCosineSimilarity, "forward", reductions.cosine_similarity)


@repair
def pooling_options() -> None:
    """max_pool2d swapped the sides of its padding, and other kinds of pooling dropped options."""
    import crypten
    from crypten.common import functions
    from crypten.gradients import AutogradAvgPool2D

    from mpcpack.compat.tensors import pooling

    replace(functions.pooling, "_pool2d_reshape", pooling.padded_windows)
    for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        replace(crypten.CrypTensor, name, pooling.adaptive)
    replace(AutogradAvgPool2D, "forward", pooling.recorded_average)


@repair
def take() -> None:
    """take along a dimension indexes with a list, which torch is about to read differently."""
    import crypten
    from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor

    from mpcpack.compat.tensors import operations

    for kind in (crypten.CrypTensor, ArithmeticSharedTensor, BinarySharedTensor):
        replace(kind, "take", operations.take)


@repair
def plaintext_cat() -> None:
    """crypten.cat ignored dim when no tensor was encrypted."""
    import crypten

    from mpcpack.compat.tensors import operations

    replace(crypten, "cat", operations.cat)


@repair
def replicated_products() -> None:
    """The replicated protocol crashed on a transposed operand."""
    from crypten.mpc.primitives import replicated

    from mpcpack.compat.tensors import operations

    replace(replicated, "replicate_shares", operations.replicate_shares)


@repair
def replicated_masks() -> None:
    """A replicated product's shares were not fresh, so the next product leaked the factors."""
    from crypten.mpc.primitives import replicated

    from mpcpack.compat.tensors import operations

    for name in ("__replicated_secret_sharing_protocol", "square", "AND"):
        replace(replicated, name, operations.rerandomized)


@repair
def validation_mode() -> None:
    """In validation mode, attributes such as shape and requires_grad turned into functions."""
    import crypten

    from mpcpack.compat.tensors import operations

    replace(crypten.debug, "validate_correctness", operations.validate_only_calls)
