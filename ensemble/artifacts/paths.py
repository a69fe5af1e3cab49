"""The name of every file and directory in a run or bundle. docs/formats.md describes their content.

The names of a trial's own files are in `tasks.models.checkpoint`, which reads and writes them.
"""

RUN_FILE = "run.json"
ENSEMBLE_FILE = "ensemble.json"
SAMPLES_FILE = "samples.parquet"
FINGERPRINT_FILE = "fingerprint.parquet"
REMOVED_FILE = "removed.parquet"
HISTORY_FILE = "search.json"
TIMES_FILE = "times.json"
THUMBNAILS_FILE = "pictures.parquet"
REPORT_FILE = "report.html"
LABEL_ERRORS_FILE = "mistakes.csv"
PAPER_FILE = "paper.md"
TEST_PREDICTIONS_FILE = "test.csv"
TEST_SAMPLES_FILE = "test_samples.parquet"
LOG_FILE = "ray.log"
LOCK_FILE = ".lock"
BUNDLE_FILE = "bundle.json"
ONNX_FILE = "model.onnx"

LOGITS_DIRECTORY = "logits"
WEIGHTS_DIRECTORY = "weights"
STUDENT_DIRECTORY = "distilled"
UPDATE_DIRECTORY = ".update"
ARCHIVED_ENSEMBLE_PREFIX = "before-update-"
ARCHIVED_STUDENT_PREFIX = "outdated-distilled-"
