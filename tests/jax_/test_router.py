import jax
import jax.numpy as jnp
import numpy as np
import pytest

import turnout.jax as tj
import turnout.te.jax as te
from tests.jax_ import reference
from tests.jax_.checks import assert_close, assert_matches, integers, normal

LOGITS = normal(2, 9, 16)
ROWS = LOGITS.reshape(18, 16)
BIAS = normal(16, std=0.1)
MASK = integers(0, 4, 2, 9) > 0


@pytest.mark.parametrize(
    "options",
    [{"score": "softmax_topk"}, {"score": "softmax"}, {"score": "sigmoid", "normalize": True, "bias": BIAS}],
    ids=lambda options: options["score"],
)
def test_route(device, options):
    assert_matches(
        lambda logits: tj.route(logits, 3, scale=2, mask=MASK, **options).weights,
        lambda logits: 2 * MASK[..., None] * reference.route(logits, 3, **options)[1],
        LOGITS,
    )


def test_ids_and_counts(device):
    ids, _, counts = tj.route(LOGITS, 3)
    want = np.argsort(-LOGITS)[..., :3]
    assert_close((ids, counts), (want, np.bincount(want.ravel(), minlength=16)))


def test_an_excluded_group_never_wins(device):
    bias = np.array([-1, -1.1, -1.2, -1.3, -2, -2, -2, -2])
    routing = tj.route(np.zeros(8), 2, score="sigmoid", normalize=True, bias=bias, num_groups=2, group_topk=1)
    assert (routing.ids.tolist(), routing.weights.tolist()) == ([0, 1], [0.5, 0.5])


def test_given_ids_may_repeat(device):
    ids = integers(0, 3, 2, 9, 4)
    assert_matches(
        lambda logits: tj.route(logits, 4, score="sigmoid", ids=ids).weights,
        lambda logits: jnp.take_along_axis(jax.nn.sigmoid(logits), ids, -1),
        LOGITS,
    )


def test_a_scale_of_zero(cpu):
    assert not np.any(tj.route(LOGITS, 3, scale=0.0).weights)


def test_balance_loss(device):
    assert_matches(
        lambda logits: tj.balance_loss(logits, 2, coeff=0.5, per_sequence=True),
        lambda logits: (reference.balance_loss(logits[0], 2) + reference.balance_loss(logits[1], 2)) / 4,
        LOGITS,
    )
    counts = integers(0, 9, 16)
    assert_matches(
        lambda logits: tj.balance_loss(logits, 2, counts=counts, total_tokens=jnp.int32(40), mask=MASK),
        lambda logits: 16 / (2 * 40**2) * (jax.nn.softmax(logits) * counts * MASK[..., None]).sum(),
        LOGITS,
    )


def test_z_loss(device):
    assert_matches(
        lambda logits: tj.z_loss(logits, coeff=0.25, mask=MASK),
        lambda logits: 0.25 * jnp.square(jax.nn.logsumexp(logits, -1)).mean(where=MASK),
        LOGITS,
    )


def test_update_bias(device):
    assert tj.update_bias(np.ones(3), np.array([1, 2, 3]), 0.25).tolist() == [1.25, 1, 0.75]


def test_transformer_engine_top_k(device):
    def dense(logits):
        ids, weights = reference.route(logits, 3, "sigmoid", True, BIAS)
        return 2.5 * (jax.nn.one_hot(ids, 16) * weights[..., None]).sum(-2)

    def ours(logits, **options):
        return te.fused_topk_with_score_function(
            logits, 3, scaling_factor=2.5, score_function="sigmoid", expert_bias=BIAS, **options
        )

    probs, _ = assert_matches(lambda logits: ours(logits)[0], dense, LOGITS)
    chosen = np.asarray(probs) > 0
    assert_close(ours(LOGITS)[1], chosen)
    assert_close(ours(LOGITS, routing_map_format="bitmap_u8")[1], np.packbits(chosen, -1, bitorder="little"))


def test_transformer_engine_aux_loss(device):
    def loss(logits):
        scores, chosen = te.fused_topk_with_score_function(logits, 2, compute_aux_scores=True)
        return te.fused_moe_aux_loss(scores, chosen.sum(0), 2, 1.0)

    assert_matches(loss, lambda logits: reference.balance_loss(logits, 2), ROWS)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tj.route(LOGITS, 17), ValueError, "k must be between 1 and"),
        (lambda: tj.route(LOGITS, -1), ValueError, "k must be between 1 and"),
        (lambda: tj.route(LOGITS, 2.0), TypeError, "k must be an integer"),
        (lambda: tj.route(LOGITS, 2, score="max"), ValueError, "score must be one of"),
        (lambda: tj.route(LOGITS, 2, mask=MASK.T), ValueError, r"mask must have shape \[2, 9\]"),
        (
            lambda: tj.z_loss(LOGITS, coeff=jnp.ones(()) * 2),
            TypeError,
            "coeff must be known while JAX traces",
        ),
        (lambda: tj.balance_loss(ROWS, 2, per_sequence=True), ValueError, "per_sequence needs"),
        (lambda: tj.balance_loss(ROWS, 2, total_tokens=0), ValueError, "total_tokens must be positive"),
        (
            lambda: te.fused_topk_with_score_function(ROWS, 2, expert_bias=BIAS),
            ValueError,
            "expert_bias needs",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_a_missing_number_is_not_read_as_zero():
    logits = jnp.ones((4, 8))
    with pytest.raises(TypeError, match="coeff"):
        tj.balance_loss(logits, 2, coeff=None)
    with pytest.raises(TypeError, match="coeff"):
        tj.z_loss(logits, coeff=None)
    with pytest.raises(TypeError, match="rate"):
        tj.update_bias(logits[0], jnp.arange(8), None)
    with pytest.raises(ValueError, match="total_tokens must be positive"):
        tj.balance_loss(logits, 2, total_tokens=np.int64(0))


def test_a_16_bit_bias_still_takes_small_steps(device):
    moved = tj.update_bias(jnp.ones(2, jnp.bfloat16), np.array([1, 3]), 1e-3)
    assert moved.tolist() == np.float32([1.001, 0.999]).tolist()
