"""The repairs to autograd, the losses and the optimizers."""

from functools import partial

from mpcpack.compat.patching import repair, replace


@repair
def backward_pass() -> None:
    """backward recursed, shared gradients' memory, and passed in silence over what it had freed."""
    from crypten import CrypTensor

    from mpcpack.compat.autograd import graph, recording

    replace(CrypTensor, "_get_autograd_forward_function", lambda _: recording.forward_function)
    replace(CrypTensor, "backward", lambda _: graph.backward)
    replace(CrypTensor, "detach", recording.unrecorded)
    replace(CrypTensor, "detach_", lambda _: recording.detach_)
    CrypTensor.__getstate__ = recording.state_without_graph


@repair
def grad_modes() -> None:
    """torch.no_grad() had no effect on CrypTensors."""
    import crypten

    from mpcpack.compat.autograd import recording

    for owner in (crypten, crypten.CrypTensor):
        replace(owner, "enable_grad", recording.enabling_torch_too)


@repair
def in_place_gradients() -> None:
    """The graph knew nothing of x[i] = y, copy_, or += on a tensor that was not yet in it."""
    from crypten import CrypTensor
    from crypten.mpc import MPCTensor

    from mpcpack.compat.autograd import recording, writes

    replace(CrypTensor, "__getattribute__", recording.attribute_lookup)
    replace(MPCTensor, "__setitem__", writes.recorded_assignment)
    replace(MPCTensor, "copy_", writes.recorded_copy)


@repair
def missing_gradients() -> None:
    """Indexing, expand, split and others left the graph without an error."""
    import crypten
    from crypten import CrypTensor
    from crypten.mpc import MPCTensor

    from mpcpack.compat.autograd import formulas, layers, recording, selections

    for owner, name, function in (
        *((CrypTensor, name, selections.selection(name)) for name in _UNREGISTERED_SELECTIONS),
        (CrypTensor, "index_add", formulas.IndexAdd),
        (CrypTensor, "scatter_add", formulas.ScatterAdd),
        (CrypTensor, "inv_sqrt", formulas.InverseRoot),
        (MPCTensor, "conv_transpose1d", layers.transposed_convolution(1)),
        (MPCTensor, "conv_transpose2d", layers.transposed_convolution(2)),
    ):
        replace(owner, name, partial(recording.recorded, name, function))
    for name in ("split", "unbind"):
        replace(CrypTensor, name, partial(recording.recorded_parts, name))
    replace(CrypTensor, "__getitem__", recording.recorded_indexing)
    replace(CrypTensor, "cossin", formulas.cosine_and_sine)
    replace(crypten.nn.GlobalAveragePool, "forward", lambda _: layers.global_average)


_UNREGISTERED_SELECTIONS = ("expand", "repeat", "unfold")


@repair
def comparison_gradients() -> None:
    """Gradients passed through comparisons and argmax, so that of x * (x > 0) was wrong."""
    from crypten.mpc import MPCTensor

    from mpcpack.compat.autograd import recording

    replace(MPCTensor, "_ltz", recording.unrecorded)


@repair
def gradient_formulas() -> None:
    """Many gradients were wrong, or crashed, for some shapes and options."""
    from crypten.gradients import FUNCTION_REGISTRY

    from mpcpack.compat.autograd import formulas, layers, selections

    for name, forward, backward in (
        ("avg_pool2d", None, layers.average_pool_backward),
        ("batchnorm", layers.batchnorm_forward, layers.batchnorm_backward),
        ("conv1d", None, layers.convolution_backward),
        ("conv2d", None, layers.convolution_backward),
        ("dot", lambda _: formulas.dot_forward, lambda _: formulas.dot_backward),
        ("log", lambda _: formulas.log_forward, lambda _: formulas.log_backward),
        ("matmul", None, formulas.matmul_backward),
        ("max", formulas.extreme_forward, None),
        ("max_pool2d", None, lambda _: layers.max_pool_backward),
        ("mean", formulas.reduction_forward, lambda _: formulas.mean_backward),
        ("min", formulas.extreme_forward, None),
        ("norm", None, formulas.norm_backward),
        ("pad", lambda _: formulas.pad_forward, lambda _: formulas.pad_backward),
        ("permute", formulas.permute_forward, None),
        ("polynomial", lambda _: formulas.polynomial_forward, formulas.polynomial_backward),
        ("pos_pow", None, formulas.pos_pow_backward),
        ("pow", formulas.pow_forward, None),
        ("reciprocal", lambda _: formulas.reciprocal_forward, None),
        ("sum", formulas.reduction_forward, formulas.sum_backward),
        ("trace", lambda _: formulas.trace_forward, lambda _: formulas.trace_backward),
        ("var", None, formulas.variance_backward),
    ):
        for method, wrap in (("forward", forward), ("backward", backward)):
            if wrap is not None:
                replace(FUNCTION_REGISTRY[name], method, wrap)
    for names, make in (
        (("__getitem__", "flip", "narrow", "take"), selections.selection),
        (("squeeze", "view"), selections.reshaping),
    ):
        for name in names:
            for method in ("forward", "backward"):
                replacement = getattr(make(name), method)
                replace(FUNCTION_REGISTRY[name], method, partial(lambda new, _: new, replacement))


@repair
def losses() -> None:
    """Cross-entropy was wrong unless the scores were a matrix, and targets got no gradient."""
    import crypten
    from crypten.gradients import FUNCTION_REGISTRY

    from mpcpack.compat.autograd import losses

    replace(FUNCTION_REGISTRY["cross_entropy"], "forward", lambda _: losses.cross_entropy_forward)
    replace(FUNCTION_REGISTRY["cross_entropy"], "backward", lambda _: losses.cross_entropy_backward)
    for name in losses.TARGET_SLOPES:
        replace(FUNCTION_REGISTRY[name], "forward", partial(losses.training_the_target, name))
        replace(FUNCTION_REGISTRY[name], "backward", partial(losses.with_target_gradient, name))
    replace(crypten.nn.loss._Loss, "__init__", losses.any_reduction)
    for name in losses.ELEMENTWISE:
        replace(getattr(crypten.nn.loss, name), "forward", partial(losses.elementwise, name))
    replace(crypten.nn.CrossEntropyLoss, "forward", lambda _: losses.cross_entropy)
    replace(crypten.nn.CrossEntropyLoss, "__getattribute__", losses.keeping_public_targets)


@repair
def adaptive_layers() -> None:
    """Adaptive pooling layers refused a plain tensor, and misread a size of `(None, b)`."""
    from crypten import nn

    from mpcpack.compat.autograd.layers import adaptive_pool

    replace(nn.AdaptiveAvgPool2d, "forward", lambda _: adaptive_pool("adaptive_avg_pool2d"))
    replace(nn.AdaptiveMaxPool2d, "forward", lambda _: adaptive_pool("adaptive_max_pool2d"))


@repair
def loaded_batchnorm() -> None:
    """After load_state_dict in evaluation mode, a BatchNorm went on using its old variance."""
    from crypten.nn.module import _BatchNorm

    from mpcpack.compat.autograd import layers

    replace(_BatchNorm, "_load_from_state_dict_crypten", layers.refreshing_inverse)


@repair
def certain_dropout() -> None:
    """With p = 1, dropout divided by zero under autograd, and dropped in evaluation mode too."""
    from crypten import CrypTensor
    from crypten.gradients import FUNCTION_REGISTRY

    from mpcpack.compat.autograd import formulas
    from mpcpack.compat.tensors import operations

    replace(CrypTensor, "dropout", operations.dropout)
    for name in ("dropout", "_feature_dropout"):
        replace(FUNCTION_REGISTRY[name], "forward", formulas.dropout_forward)


@repair
def replaced_parameters() -> None:
    """An optimizer that was made before encrypt() went on holding the plain parameters."""
    import crypten
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from mpcpack.compat.autograd import parameters

    replace(crypten.nn.Module, "named_parameters", parameters.noting_places)
    replace(crypten.optim.Optimizer, "zero_grad", parameters.following)
    register_optimizer_step_pre_hook(parameters.follow)
