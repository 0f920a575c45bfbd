"""Cross-entropy losses for JAX."""

from jxent._binary import binary_cross_entropy, binary_log_loss
from jxent._categorical import cross_entropy, sparse_cross_entropy
from jxent._divergence import entropy, kl_divergence
from jxent._faults import checkify_reports
from jxent._linear import linear_cross_entropy, linear_kl_divergence
from jxent._metrics import Aux, Metrics
from jxent._probabilities import log_loss, nll_loss

__all__ = [
    "Aux",
    "Metrics",
    "binary_cross_entropy",
    "binary_log_loss",
    "checkify_reports",
    "cross_entropy",
    "entropy",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "log_loss",
    "nll_loss",
    "sparse_cross_entropy",
]
