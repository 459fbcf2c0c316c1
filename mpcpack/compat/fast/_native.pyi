from numpy.typing import NDArray

def add_matmul(
    left: NDArray,
    right: NDArray,
    out: NDArray,
    m: int,
    k: int,
    n: int,
    by_columns: bool,
    amx: bool,
    /,
) -> None: ...
def multiply_wide(*words: NDArray) -> None: ...
def add_wide_matmul(*words_and_shift: NDArray | int) -> bool: ...
def has_amx() -> bool: ...
