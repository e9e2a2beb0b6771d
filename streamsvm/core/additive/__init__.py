"""The additive least-squares SVM, and its compiled updates from the sample store."""
