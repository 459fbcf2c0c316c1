"""What each ONNX operator does with each of its inputs."""

from enum import Enum, auto


class Role(Enum):
    STRUCTURE = auto()  # decides shapes or what goes where
    CONDITION = auto()  # decides which nodes run, and how often
    SETTING = auto()  # a bound, exponent or fill: mostly chosen by a person, sometimes learned
    WEIGHT = auto()
    INGREDIENT = auto()  # goes into a weight that is computed from constants alone
    CODE = auto()  # chooses each value of such a weight, from a table or between two
    VARIANCE = auto()
    ZERO_POINT = auto()
    OPERAND = auto()  # enters arithmetic, as biases, masks and the numbers in formulas all do
    UNKNOWN = auto()  # enters an operator that these tables do not know
    MOVED = auto()  # comes out again, rearranged
    COMPARED = auto()  # comes out as a mask or as positions
    IGNORED = auto()  # only its shape or type matters


def _table(**entries: str) -> dict[tuple[str, int], str]:
    """From `what="Op:1,2 Other:0"` to `{("Op", 1): "what", ...}`."""
    return {
        (operator, int(slot)): what
        for what, words in entries.items()
        for operator, slots in (word.split(":") for word in words.split())
        for slot in slots.split(",")
    }


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

_STRUCTURE = _table(
    shape="""Reshape:1 Expand:1 ConstantOfShape:0 AffineGrid:1 CenterCropPad:1 Col2Im:1,2
        MaxUnpool:2""",
    axes="Squeeze:1 Unsqueeze:1 CumSum:1 CumProd:1 Slice:3 Pad:3 DFT:2 "
    + " ".join(f"Reduce{kind}:1" for kind in _REDUCTIONS.split()),
    split_sizes="Split:1 SplitToSequence:1",
    bounds="Slice:1,2,4 Range:0,1,2 Trilu:1",
    padding="Pad:1",
    sizes="""Tile:1,2 TopK:1 OneHot:1 Resize:1,2,3 Upsample:1 DFT:1 STFT:1,3 HannWindow:0
        HammingWindow:0 BlackmanWindow:0 MelWeightMatrix:0,1,2,3,4 NonMaxSuppression:2""",
    lengths="RNN:4 GRU:4 LSTM:4 ReverseSequence:1 Attention:6",
    indices="""Gather:1 GatherElements:1 GatherND:1 Scatter:1 ScatterElements:1 ScatterND:1
        TensorScatter:2 OneHot:0 MaxUnpool:1 RoiAlign:2 RotaryEmbedding:3 SequenceAt:1
        SequenceErase:1 SequenceInsert:2 ArrayFeatureExtractor:1 NegativeLogLikelihoodLoss:1
        SoftmaxCrossEntropyLoss:1 GroupedMatMul:2""",
    regions="RoiAlign:1 MaxRoiPool:1",
    condition="If:0",
    mask="Where:0 Compress:1",
    option="Dropout:1,2 NonMaxSuppression:3,4",
)
_OTHER_ROLES = _table(
    SETTING="Pow:1 Clip:1,2 Pad:2 OneHot:2 Mod:1 BitShift:1",
    VARIANCE="BatchNormalization:4",
    ZERO_POINT="""QuantizeLinear:2 DequantizeLinear:2 MatMulInteger:2,3 ConvInteger:2,3
        QLinearConv:2,5,7 QLinearMatMul:2,5,7 QGemm:2,5,8""",
    WEIGHT="""Conv:0,1,2 ConvTranspose:0,1,2 DeformConv:1,3 Gemm:0,1,2 MatMul:0,1 PRelu:1
        BatchNormalization:1,2,3 InstanceNormalization:1,2 LayerNormalization:1,2
        GroupNormalization:1,2 RMSNormalization:1 RNN:1,2,3 GRU:1,2,3 LSTM:1,2,3,7
        QuantizeLinear:1 DequantizeLinear:1 MatMulInteger:0,1 ConvInteger:0,1
        QLinearConv:0,1,3,4,6,8 QLinearMatMul:0,1,3,4,6 QGemm:0,1,3,4,6,7
        FusedConv:0,1,2 FusedGemm:0,1,2 FusedMatMul:0,1""",
    MOVED="""Identity:0 Cast:0 CastLike:0 Reshape:0 Flatten:0 Squeeze:0 Unsqueeze:0 Transpose:0
        Expand:0 Tile:0 Slice:0 Split:0 Pad:0 Trilu:0 Gather:0 GatherElements:0 GatherND:0
        Compress:0 Where:1,2 Scatter:0,2 ScatterElements:0,2 ScatterND:0,2 Dropout:0
        DepthToSpace:0 SpaceToDepth:0 QuantizeLinear:0 DequantizeLinear:0 SplitToSequence:0
        ConcatFromSequence:0 SequenceAt:0 SequenceErase:0 SequenceInsert:0,1 Optional:0
        OptionalGetElement:0 ArrayFeatureExtractor:0""",
    COMPARED="""Equal:0,1 Greater:0,1 GreaterOrEqual:0,1 Less:0,1 LessOrEqual:0,1 ArgMax:0
        ArgMin:0 TopK:0 NonZero:0 IsNaN:0 IsInf:0 NonMaxSuppression:0,1""",
    IGNORED="""Shape:0 Size:0 CastLike:1 EyeLike:0 RandomNormalLike:0 RandomUniformLike:0
        SequenceLength:0 OptionalHasElement:0""",
)
_ROLE_OF_OTHER_INPUTS = {
    "Concat": Role.MOVED,
    "SequenceConstruct": Role.MOVED,
    "If": Role.MOVED,  # a packed model's If takes the results of both branches as inputs
    "Einsum": Role.WEIGHT,
}

LOOKUPS = {"Gather", "GatherElements", "GatherND"}
CHOICES = {"indices of Gather", "indices of GatherElements", "mask of Where"}
_FUSED = ("FusedConv", "FusedGemm", "FusedMatMul")
INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger"}
# The operators of other domains that the tables above describe.
FOREIGN_OPERATORS = {
    "com.microsoft": {"QuantizeLinear", "DequantizeLinear", "QGemm", *_FUSED},
    "mpcpack": {"If", "UnitRms", "CacheAppend", "CacheScores", "CacheAverage"},
}

# Classical models keep what they learned in attributes.
LEARNED_ATTRIBUTES = """base_values class_weights coefficients imputed_value_floats intercepts
    leaf_weights nodes_hitrates nodes_splits nodes_values offset prob_a prob_b rho scale
    support_vectors target_weights values_floats weights""".split()


def role_of(operator: str, slot: int) -> tuple[Role, str]:
    """The role of a standard operator's input, and words for it."""
    if what := _STRUCTURE.get((operator, slot)):
        return Role.STRUCTURE, f"{what.replace('_', ' ')} of {operator}"
    if name := _OTHER_ROLES.get((operator, slot)):
        return Role[name], operator
    return _ROLE_OF_OTHER_INPUTS.get(operator, Role.OPERAND), operator
