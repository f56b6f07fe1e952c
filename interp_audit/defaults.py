"""Default values that the Python functions and the command share. Importing this is cheap."""

GATE_COUNT = 5000
MAX_LOG_GATE = 0.05
FIT_TOLERANCE = 0.15
ANSWER_COUNT = 50  # rows per task for which `compose` generates final answers

TRAINING_STEPS = 1000  # of `learned` and `distill`
CALIBRATION_CONTEXT = 128  # tokens per calibration sequence
INTERPOLATION_POINTS = 5

MAX_NEW_TOKENS = 128
