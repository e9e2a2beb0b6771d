"""Erase one customer's samples, and compare the model with one that was trained without them.

python examples/erasure.py
"""

import argparse

import numpy as np
from river import datasets

from streamsvm import SVC

CUSTOMER_COUNT = 20


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args(arguments)

    stream = list(datasets.Bananas().take(options.rows))
    # With a fixed gamma, the two models can differ only through their samples.
    model = SVC(C=10, gamma=1.0, window=None)
    reference = model.clone()
    for row, (x, y) in enumerate(stream):
        customer = f"customer {row % CUSTOMER_COUNT}"
        model.learn_one(x, y, owner=customer)
        if customer != "customer 7":
            reference.learn_one(x, y)

    def compute_distance() -> float:
        points = [x for x, _ in stream]
        return float(np.abs(model.decision_many(points) - reference.decision_many(points)).max())

    before = compute_distance()
    model.forget(owner="customer 7")
    after = compute_distance()
    print(f"erased {len(stream) - model.n_samples} of {len(stream)} samples")
    print(f"largest difference from a model trained without them: {before:.2g} before, {after:.2g} after")
    print(f"KKT violation: {model.certificate().kkt_violation:.2g}")
    return {"before": before, "after": after}


if __name__ == "__main__":
    main()
