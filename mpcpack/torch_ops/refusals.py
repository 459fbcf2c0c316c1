"""The calls that cannot run on a secret, each with the reason and the way out."""

from mpcpack.errors import MpcpackError


class Refusal(MpcpackError, NotImplementedError):
    """Inside a trace its message is a reason, which `calls` puts after the name that was called."""


class PublicWrite(Refusal, TypeError):
    """A TypeError makes Python retry `public += secret` as `public = public + secret`."""


SELECTION = (
    "the size of its result would show how many elements were selected. Keep the shape, as in "
    "torch.where(mask, x, 0), and count with mask.sum()"
)
DISTINCT = (
    "the size of its result would show which values occur. Sort, and mark where neighbours "
    "differ: s = torch.sort(x).values; first = s[1:] != s[:-1]"
)
COUNTS = (
    "the size of its result would show the largest value. Give the size yourself, as in "
    "torch.nn.functional.one_hot(ids, num_classes).sum(0)"
)
REPEATS = (
    "the size of its result would show the counts. Use public counts, or give their sum as "
    "output_size"
)
PYTHON_VALUE = (
    "it needs a secret's value as a Python number or bool, which every party would see. Compute "
    "both cases and choose with torch.where(condition, a, b), or open the value with "
    "get_plain_text()"
)
MEMORY = "it works on a tensor's memory, and a party holds only a share of that"
PUBLIC_WRITE = (
    "it would write a secret into a public tensor. Make that tensor secret first, as "
    "x.new_zeros(shape) and crypten.cryptensor(t) do. A public BatchNorm needs model.eval()"
)
NOT_A_NUMBER = "a secret cannot hold NaN. Keep a mask of the missing values instead"
MASK_OR_INDEX = (
    "the index may be a mask, and " + SELECTION + ". If it holds positions, write index.long()"
)

# By the name of the operator in torch's dispatcher.
OPERATORS = {
    **dict.fromkeys(["argwhere", "nonzero", "nonzero_numpy"], SELECTION),
    **dict.fromkeys(
        ["_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive"],
        DISTINCT,
    ),
    "bincount": COUNTS,
    # tolist() and numpy() read memory, and show in a trace only by their call of resolve_neg.
    **dict.fromkeys(
        ["_local_scalar_dense", "allclose", "equal", "is_nonzero", "item", "resolve_neg"],
        PYTHON_VALUE,
    ),
    "set_": MEMORY,
    **dict.fromkeys(
        ["linalg_lstsq", "linalg_pinv"],
        "it must look at the matrix's rank. For independent columns, write "
        "torch.linalg.solve(a.T @ a, a.T @ b)",
    ),
}

# By the name that the user calls. These would act on the dummy, unseen.
CALLS = {
    **dict.fromkeys(
        """apply_ as_strided as_strided_ as_strided_copy as_strided_scatter as_subclass
        const_data_ptr data_ptr map2_ map_ resize resize_ resize_as resize_as_ share_memory_ storage
        storage_offset stride untyped_storage""".split(),
        MEMORY,
    ),
    **dict.fromkeys(
        ["backward", "grad", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"],
        "torch's autograd does not record secrets. Call result.backward(), and read x.grad of a "
        "tensor that was made with requires_grad=True",
    ),
}
