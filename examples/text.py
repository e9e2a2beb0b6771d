"""Filter spam with a linear SVM on TF-IDF, and list the words with the largest weights.

python examples/text.py DIRECTORY

DIRECTORY contains sms.tsv: on each line, `ham` or `spam`, a tab, and a message.
"""

import argparse
from pathlib import Path

from river import feature_extraction, metrics

from streamsvm import SVC


def main(arguments: list[str] | None = None) -> tuple[float, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    path = parser.parse_args(arguments).directory / "sms.tsv"
    if not path.is_file():
        parser.error(f"{path} does not exist")

    # Each word is a feature. The vocabulary grows with the stream, and shrinks as messages leave the window.
    svm = SVC(kernel="linear", C=1, solver="incremental", window=3000, class_weight={"spam": 3})
    model = feature_extraction.TFIDF() | svm
    f1 = metrics.F1()
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            label, _, message = line.partition("\t")
            f1.update(label == "spam", model.predict_one(message) == "spam")
            model.learn_one(message, label)

    # A positive weight increases the decision value of the label that sorts last.
    weights = svm.weights
    words = sorted(weights, key=weights.get, reverse=True)[:10]
    print(f"{f1} for spam, with {svm.n_support:,} support vectors over {len(weights):,} words")
    print("words with the largest spam weights:", ", ".join(words))
    return f1.get(), words


if __name__ == "__main__":
    main()
