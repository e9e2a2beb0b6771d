"""One update of an SVM, from the input rows to the published solution, and prediction from that solution.

`pipeline` is the compiled state machine that runs the steps in `admission` and `solving`. `driver` calls it
from Python and handles its requests, such as a `refresh` of the estimates. `batch` learns many rows at once.
"""
