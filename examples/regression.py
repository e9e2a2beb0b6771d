"""Predict a poll average from five pollsters' figures, and compare with River's linear regression.

python examples/regression.py
"""

import argparse

from river import compose, datasets, evaluate, linear_model, metrics, preprocessing

from streamsvm import SVR, NuSVR


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1001)
    options = parser.parse_args(arguments)

    # C and epsilon are in the target's units, here percentage points. NuSVR estimates epsilon itself.
    nu_svr = NuSVR(C=3, nu=0.5, window=100, standardize=True)
    models = {
        "SVR": SVR(C=3, epsilon=0.1, window=100, standardize=True),
        "NuSVR": nu_svr,
        "linear": preprocessing.StandardScaler() | linear_model.LinearRegression(intercept_lr=0.1),
    }
    errors = {}
    for name, model in models.items():
        stream = datasets.TrumpApproval().take(options.rows)
        pipeline = compose.Discard("ordinal_date") | model
        errors[name] = evaluate.progressive_val_score(stream, pipeline, metrics.MAE()).get()
        print(f"{name:<8}mean absolute error {errors[name]:.3f}")
    print(f"NuSVR's tube is ±{nu_svr.epsilon_:.3f}, with {nu_svr.n_support} support vectors")
    return errors


if __name__ == "__main__":
    main()
