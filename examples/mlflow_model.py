"""Log a classifier of a raw table to a temporary MLflow store, and predict with the loaded model.

python examples/mlflow_model.py
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from streamsvm.sklearn import AutoSVC

MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # A directory store needs this option. A SQLite store needs SQLAlchemy, which mlflow-skinny lacks.
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def make_customers(row_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return a synthetic table with a category, a date and missing values, and each customer's outcome."""
    rng = np.random.default_rng(0)
    plan = rng.choice(["free", "basic", "premium"], row_count)
    visits = rng.gamma(4, 2, row_count)
    X = pd.DataFrame(
        {
            "plan": plan,
            "signup": pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(700, size=row_count), "D"),
            "visits": np.where(rng.random(row_count) < 0.1, np.nan, visits),
        },
        index=[f"customer {index}" for index in range(row_count)],
    )
    has_left = visits + rng.normal(size=row_count) < np.where(plan == "free", 11, 5)
    return X, pd.Series(np.where(has_left, "left", "stayed"), X.index)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args(arguments)

    os.environ.update(MLFLOW_ENVIRONMENT)
    import mlflow  # Its import starts the telemetry client, unless that is disabled.

    X_train, X_test, y_train, y_test = train_test_split(*make_customers(options.rows), random_state=0)
    classifier = AutoSVC().fit(X_train, y_train, ids=X_train.index)
    accuracy = classifier.score(X_test, y_test)
    probabilities = classifier.predict_proba(X_test)

    with tempfile.TemporaryDirectory() as directory:
        mlflow.set_tracking_uri(Path(directory, "store").as_uri())
        mlflow.set_experiment("churn")
        with mlflow.start_run():
            mlflow.log_params(classifier.get_params())
            mlflow.log_metric("accuracy", accuracy)
            # An `input_example` would copy rows to the store, where `forget` cannot erase them.
            model_info = mlflow.sklearn.log_model(
                classifier,
                name="classifier",
                serialization_format="cloudpickle",  # The default needs skops, and a list of trusted types.
                signature=mlflow.models.infer_signature(X_test, probabilities),
                pyfunc_predict_fn="predict_proba",
                pip_requirements=["streamsvm[sklearn]", "cloudpickle", "pandas"],
            )
        served_model = mlflow.pyfunc.load_model(model_info.model_uri)  # As `mlflow models serve` loads it.
        loaded_classifier = mlflow.sklearn.load_model(model_info.model_uri)

    max_difference = float(np.abs(served_model.predict(X_test) - probabilities).max())
    n_erased = loaded_classifier.forget_many(X_train.index[:1])
    print(f"test accuracy: {accuracy:.3f}")
    print(
        f"largest difference between the probabilities of the fitted and loaded model: {max_difference:.2g}"
    )
    print(f"the loaded model has erased {n_erased} of its {len(X_train)} samples")
    return {"accuracy": accuracy, "max_difference": max_difference, "n_erased": n_erased}


if __name__ == "__main__":
    main()
