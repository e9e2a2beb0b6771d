"""Synthetic payments with about 7% fraud. Nearly every payment is more likely to be legitimate than fraud."""

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_auc_score


def compute_fraud_probabilities(payments):
    """Return the true probability of fraud of each payment."""
    risks = [1.2 * np.log(payment["amount"]) + 2 * (payment["channel"] == "online") for payment in payments]
    return expit(np.array(risks) - 8.5)


def make_payments(count, seed):
    """Return the features of `count` payments, and a list of their labels."""
    rng = np.random.default_rng(seed)
    amounts = rng.lognormal(3.5, 1.2, count).round(2).tolist()
    channels = np.where(rng.random(count) < 0.4, "online", "shop").tolist()
    payments = [
        {"amount": amount, "channel": channel} for amount, channel in zip(amounts, channels, strict=True)
    ]
    return payments, np.where(
        rng.random(count) < compute_fraud_probabilities(payments), "fraud", "ok"
    ).tolist()


def compute_expected_roc_auc(payments, scores):
    """Return the ROC AUC of `scores` under the true probabilities, which removes the noise of the labels."""
    probabilities = compute_fraud_probabilities(payments)
    return roc_auc_score(
        np.repeat([True, False], len(payments)),
        np.tile(scores, 2),
        sample_weight=np.concatenate((probabilities, 1 - probabilities)),
    )
