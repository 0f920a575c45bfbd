"""Logits that are scaled, capped, normalised or cast inside the ``jit`` that holds the loss."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jxent
from tests import reference
from tests.compare import assert_close, in_float64
from tests.made_logits import BINARY, HEADS, KINDS, MAKERS, PROBABILITIES, SOFTMAX, check
from tests.reference import indices, normal
from tests.tiers import case

REDUCTIONS = "none", "mean"

# The shape and the class axis, on both sides of each size at which a CPU evaluates a loss differently.
SIZES = {
    "21 classes, unrolled": ((3, 67, 21), -1),
    "22 classes": ((3, 67, 22), -1),
    "2**17 logits, 32 classes": ((4, 1024, 32), -1),
    "33 classes, argmax in groups": ((3, 67, 33), -1),
    "blocks of short rows": ((3, 21847, 2), -1),
    "blocks of long rows": ((2, 263, 507), -1),
    "blocks with classes on axis 1": ((3, 37, 50, 61), 1),
    "a vocabulary": ((2, 6, 34819), -1),
    "blocks of few columns": ((2, 25, 9001), 1),
    "blocks that heavy losses transpose": ((2, 11003, 13), -1),
    "4 classes, whose divergences are unrolled": ((3, 67, 4), -1),
}
BINARY_SIZES = {"2**17": (4, 2**15), "2**17 + 1": (3, 43691), "blocks in each example": (2, 3, 50021)}


def rotated(values, turn):
    """Where the product of several axes would be too large, one of them takes turns."""
    return list(values)[turn % len(values)]


def lowered_for(platform):
    """Like ``jax.jit``, but it runs here the program that JAX would hand to that platform's compiler."""

    def compile(function):
        def run(*arguments):
            unchecked = [jax.export.DisabledSafetyCheck.platform()]
            exported = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=unchecked)(*arguments)
            # XLA's CPU compiler aborts on what this pass makes of a GPU's cumulative sum.
            options = {"xla_disable_hlo_passes": "associative-scan-rewriter"} if jax.default_backend() == "cpu" else {}
            return jax.jit(exported.call, compiler_options=options)(*arguments)

        return run

    return compile


def test_a_scaled_classifier_that_is_always_right():
    x = normal(0, 1000, 2, scale=3)
    rows = np.eye(2, dtype=np.float32)[x.argmax(-1)]
    expected = in_float64(lambda x: reference.cross_entropy(x / 0.7, rows), x)
    assert_close(jax.jit(lambda x: jxent.cross_entropy(x / 0.7, rows))(x), expected)
    aux = jax.jit(lambda x: jxent.sparse_cross_entropy(x / 0.7, rows.argmax(-1), return_aux=True)[1])(x)
    assert np.all(aux.correct)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_confident_bfloat16_rows_under_a_scale(platform):
    labels = indices(1, 507, 256)
    rows = np.float32(labels[:, None] == np.arange(507))
    x = (normal(0, 256, 507) + 17 * rows).astype(jnp.bfloat16)
    # A GPU multiplies by the divisor's reciprocal, rounded to bfloat16. This one's is within 0.03% of exact.
    divisor = 117 / 128

    def losses(x):
        return (
            jxent.cross_entropy(x / divisor, rows, reduction="none"),
            jxent.sparse_cross_entropy(x / divisor, labels, reduction="none"),
            jxent.sparse_cross_entropy(x / divisor, labels, focal_gamma=0.5, reduction="none") ** (1 / 1.5),
        )

    # Rounding a logit near 19 to bfloat16 moves it by up to 1/16, and so these losses by as large a share.
    logits = np.float64(x) / divisor
    expected = in_float64(lambda z: reference.cross_entropy(z, rows, reduction="none"), logits)
    assert_close(lowered_for(platform)(losses)(x), (expected,) * 3, rtol=0.08)


@pytest.mark.parametrize(
    ("kind", "maker", "context", "reduction"),
    [
        case(kind, maker, rotated(["grad", "grad", "value"], i + j), rotated(REDUCTIONS, i), always=(i - j) % 5 == 0)
        for (i, kind), (j, maker) in itertools.product(enumerate(KINDS), enumerate(MAKERS))
    ],
)
def test_every_loss_with_every_maker(kind, maker, context, reduction):
    check(kind, (500, 2) if kind in SOFTMAX else (200, 10), maker=maker, context=context, reduction=reduction)


@pytest.mark.parametrize(
    ("kind", "context", "maker", "reduction"),
    [
        case(kind, context, rotated(MAKERS, i + 2 * j + 2), rotated(REDUCTIONS, i // 2), always=i % 4 == 3 * j)
        for (i, kind), (j, context) in itertools.product(enumerate(KINDS), enumerate(["vmap", "scan"]))
    ],
)
def test_every_loss_inside_vmap_and_scan(kind, context, maker, reduction):
    check(kind, (3, 67, 10), maker=maker, context=context, reduction=reduction)


@pytest.mark.parametrize(
    ("size", "kind", "maker", "context", "reduction"),
    [
        case(
            size,
            kind,
            rotated(MAKERS, i + j),
            rotated(["grad", "vmap", "grad", "scan"], i + j // 2) if "blocks" in size else "grad",
            rotated(REDUCTIONS, i // 2 + j),
            always=kind == rotated(["sparse rich", "rows rich"], i)
            or kind == rotated(["one-hot", "sparse", "kl", "entropy"], i),
        )
        for (i, size), (j, kind) in itertools.product(enumerate(SIZES), enumerate(SOFTMAX))
    ],
)
def test_both_sides_of_every_size(size, kind, maker, context, reduction):
    check(kind, *SIZES[size], maker=maker, context=context, reduction=reduction)


@pytest.mark.parametrize(
    ("shape", "maker", "context"),
    [
        case(shape, rotated(MAKERS, i), rotated(["grad", "vmap", "scan"], i), always=i % 2)
        for i, shape in enumerate([(2, 127, 1), (2, 128, 1), (2, 131, 15), (2, 131, 16), (5, 32769, 1), (5, 32768, 1)])
    ],
)
def test_both_sides_of_the_sizes_that_are_streamed(shape, maker, context):
    check("sparse", (3, *shape), 2, maker=maker, context=context)


@pytest.mark.parametrize(
    ("size", "kind", "maker", "context", "reduction"),
    [
        case(
            size,
            kind,
            rotated(MAKERS, i + j),
            rotated(["vmap", "scan"], j) if "example" in size else "grad",
            rotated(["mean", "sum"], i + j),
            always=(i + j) % 3 == 2,
        )
        for (i, size), (j, kind) in itertools.product(enumerate(BINARY_SIZES), enumerate(BINARY))
    ],
)
def test_large_binary_losses(size, kind, maker, context, reduction):
    check(kind, BINARY_SIZES[size], maker=maker, context=context, reduction=reduction)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        case(
            kind,
            size,
            always=(kind, size) in [("log", "blocks with classes on axis 1"), ("linear", "blocks of long rows")],
        )
        for kinds, sizes in [
            (PROBABILITIES, ["blocks of short rows", "blocks with classes on axis 1"]),
            (HEADS, ["33 classes, argmax in groups", "blocks of long rows"]),
        ]
        for kind, size in itertools.product(kinds, sizes)
    ],
)
def test_large_probabilities_and_heads(kind, size):
    check(kind, *SIZES[size], maker="scaled", reduction="mean")


@pytest.mark.parametrize(
    ("kind", "platform", "maker"),
    [
        case(kind, rotated(["cuda", "tpu"], i // 2), rotated(MAKERS, i), always=kind in ("one-hot", "linear"))
        for i, kind in enumerate(KINDS)
    ],
)
def test_the_programs_for_accelerators(kind, platform, maker):
    check(kind, (67, 123), maker=maker, reduction="mean", compile=lowered_for(platform))


@pytest.mark.parametrize(
    "kind", [case(kind, always=kind in ("rows rich", "linear")) for kind in (*SOFTMAX, "log", "linear")]
)
def test_a_vocabulary_that_a_gpu_reduces_in_parts(kind):
    check(kind, (13, 7 * 1187), maker="scaled", reduction="mean", compile=lowered_for("cuda"))


def test_the_first_of_equal_logits_is_predicted_whichever_part_it_is_in():
    firsts, logits = np.array([0, 1186, 1187, 5000, 7 * 1187 - 1]), normal(0, 5, 7 * 1187)
    logits[(np.arange(7 * 1187) - firsts[:, None]) % 593 == 0] = 9
    logits[np.arange(7 * 1187) < firsts[:, None]] = 0
    predict = lowered_for("cuda")(lambda x: jxent.sparse_cross_entropy(x, firsts, return_aux=True)[1].prediction)
    np.testing.assert_array_equal(predict(logits), firsts)
