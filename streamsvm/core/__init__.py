"""The numerical core: sample storage, kernels and solvers. It handles only arrays and numbers.

It does not depend on River, feature names or labels. The rest of the package imports it only through this
module. Start reading at `engine.py`.
"""

from streamsvm.core.additive.svm import AdditiveBasis, LeastSquaresSVM, select_ridge
from streamsvm.core.additive.tracking import (
    SELECTION_SEED,
    AdditiveTracker,
    TrackingRules,
    compute_class_priors,
    compute_pair_values,
    follow_store,
    predict_additive_rows,
)
from streamsvm.core.calibration import MIN_PROBABILITY, THRESHOLD
from streamsvm.core.certificate import Certificate, combine_certificates
from streamsvm.core.cross_validation import Fold, assign_blocked_folds, cross_val_decision_values
from streamsvm.core.dual.losses import LOSSES
from streamsvm.core.engine import Engine, PredictionBuffers
from streamsvm.core.ensemble.exponential_weights import (
    ABSOLUTE_ERROR,
    ACCURACY,
    BALANCED_ACCURACY,
    F1,
    LOSS_DECAY,
    compute_exponential_weights,
)
from streamsvm.core.ensemble.pending_predictions import PendingPredictionCache
from streamsvm.core.ensemble.weighted_ensemble import EnsembleStatistics, WeightedEnsemble
from streamsvm.core.generalization import compute_squared_norms, compute_squared_radius, predict_leave_one_out
from streamsvm.core.kernel.kernel_matrix import KernelMatrix
from streamsvm.core.kernel.kernels import KERNELS
from streamsvm.core.kernel.tiles import call_with_one_blas_thread
from streamsvm.core.metric_learning.leave_one_out import LeaveOneOutLoss
from streamsvm.core.metric_learning.neighbors import NeighborSearch, add_sparse_products, select_neighbors
from streamsvm.core.metric_learning.optimizer import (
    MOVING_AVERAGE,
    VALUE,
    AdamSettings,
    MetricOptimizer,
    take_adam_step,
)
from streamsvm.core.metric_learning.parameters import (
    FIRST_DIRECTION,
    FIRST_SEGMENT,
    LOG_GLOBAL_SCALE,
    LOG_RIDGE,
    LOG_UNWARPED_WEIGHT,
    LOG_WEIGHT,
    N_COLUMN_PARAMETERS,
    N_DIRECTIONS,
    N_SEGMENTS,
    N_SHARED_PARAMETERS,
    MetricMap,
)
from streamsvm.core.native.arrays import INVERSE_GOLDEN_RATIO, hash_to_unit_interval, subsample_evenly
from streamsvm.core.native.disk_cache import can_cache
from streamsvm.core.native.jit import get_compilation_seconds, get_time_excluding_compilation
from streamsvm.core.native.record import Floats, IntMatrix, Ints, Matrix
from streamsvm.core.native.signals import WorkerPool, call_with_lock
from streamsvm.core.partition.leaf import MAX_LEAF_DECISION_VALUE, LeafSamples, LeafSVM, StoredSolution
from streamsvm.core.partition.rows import (
    ARRIVAL,
    MAX_LEAF_COORDINATE,
    N_REFERENCE_FIELDS,
    SLOT,
    LeafKernel,
    RowTable,
    StoredSamples,
    build_row_table,
    route_rows,
)
from streamsvm.core.settings import (
    C_SVC,
    EPSILON_SVR,
    GAMMA_QUANTILES,
    NU_SVC,
    NU_SVR,
    ONE_CLASS,
    ColumnNames,
    KernelFunction,
    Settings,
    uses_gamma,
)
from streamsvm.core.snapshot import Snapshot
from streamsvm.core.solution import EngineView, SupportVectors
from streamsvm.core.solvers.decomposition import ProgressCallback
from streamsvm.core.solvers.progress import SOLVERS
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.state.window import (
    EVICTION_POLICIES,
    MAX_AGE_IN_WINDOWS,
    MAX_MINORITY_FRACTION,
    PROTECTED_FRACTION,
    UNDERSAMPLING_EXEMPT_FRACTION,
)
from streamsvm.core.store.column_statistics import ColumnStatistics, round_to_log_grid
from streamsvm.core.store.metric import TAIL_CURVATURE, LearnedMetric, warp_columns
from streamsvm.core.store.rows import (
    N_METADATA_FIELDS,
    TARGET,
    TIME,
    WEIGHT,
    SparseRows,
    compute_offsets,
    expand_spans,
)
from streamsvm.core.store.samples import CATEGORY_SCALE, MAX_ABS_VALUE
from streamsvm.core.store.scaling import Scaling
from streamsvm.core.update.driver import IllConditionedError
from streamsvm.core.voting import MULTICLASS_SCHEMES

__all__ = [
    "ABSOLUTE_ERROR",
    "ACCURACY",
    "ARRIVAL",
    "BALANCED_ACCURACY",
    "CATEGORY_SCALE",
    "C_SVC",
    "EPSILON_SVR",
    "EVICTION_POLICIES",
    "F1",
    "FIRST_DIRECTION",
    "FIRST_SEGMENT",
    "GAMMA_QUANTILES",
    "INVERSE_GOLDEN_RATIO",
    "KERNELS",
    "LOG_GLOBAL_SCALE",
    "LOG_RIDGE",
    "LOG_UNWARPED_WEIGHT",
    "LOG_WEIGHT",
    "LOSSES",
    "LOSS_DECAY",
    "MAX_ABS_VALUE",
    "MAX_AGE_IN_WINDOWS",
    "MAX_LEAF_COORDINATE",
    "MAX_LEAF_DECISION_VALUE",
    "MAX_MINORITY_FRACTION",
    "MIN_PROBABILITY",
    "MOVING_AVERAGE",
    "MULTICLASS_SCHEMES",
    "NU_SVC",
    "NU_SVR",
    "N_COLUMN_PARAMETERS",
    "N_DIRECTIONS",
    "N_METADATA_FIELDS",
    "N_REFERENCE_FIELDS",
    "N_SEGMENTS",
    "N_SHARED_PARAMETERS",
    "ONE_CLASS",
    "PROTECTED_FRACTION",
    "SELECTION_SEED",
    "SLOT",
    "SOLVERS",
    "TAIL_CURVATURE",
    "TARGET",
    "THRESHOLD",
    "TIME",
    "UNDERSAMPLING_EXEMPT_FRACTION",
    "VALUE",
    "WEIGHT",
    "AdamSettings",
    "AdditiveBasis",
    "AdditiveTracker",
    "Certificate",
    "ColumnNames",
    "ColumnStatistics",
    "Engine",
    "EngineView",
    "EnsembleStatistics",
    "Floats",
    "Fold",
    "IllConditionedError",
    "IntMatrix",
    "Ints",
    "KernelFunction",
    "KernelMatrix",
    "LeafKernel",
    "LeafSVM",
    "LeafSamples",
    "LearnedMetric",
    "LeastSquaresSVM",
    "LeaveOneOutLoss",
    "Matrix",
    "MetricMap",
    "MetricOptimizer",
    "NeighborSearch",
    "PendingPredictionCache",
    "PredictionBuffers",
    "ProgressCallback",
    "RowTable",
    "Scaling",
    "Settings",
    "Snapshot",
    "SparseRows",
    "StoredSamples",
    "StoredSolution",
    "SupportVectors",
    "TrackingRules",
    "Transaction",
    "WeightedEnsemble",
    "WorkerPool",
    "add_sparse_products",
    "assign_blocked_folds",
    "build_row_table",
    "call_with_lock",
    "call_with_one_blas_thread",
    "can_cache",
    "combine_certificates",
    "compute_class_priors",
    "compute_exponential_weights",
    "compute_offsets",
    "compute_pair_values",
    "compute_squared_norms",
    "compute_squared_radius",
    "cross_val_decision_values",
    "expand_spans",
    "follow_store",
    "get_compilation_seconds",
    "get_time_excluding_compilation",
    "hash_to_unit_interval",
    "predict_additive_rows",
    "predict_leave_one_out",
    "round_to_log_grid",
    "route_rows",
    "select_neighbors",
    "select_ridge",
    "subsample_evenly",
    "take_adam_step",
    "uses_gamma",
    "warp_columns",
]
