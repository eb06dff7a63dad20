"""The nominal time of every operation, in seconds on one CPU core.

Decisions rest on counts of operations times these numbers, never on the clock, so a seed gives one result on any
machine. Changing a number can change the events of a seed, but cannot invalidate a trained file.
"""

# For each point, in samplers.
GRID_POINT, GRID_COLUMN = 2e-8, 8e-9
VEGAS_AXIS, VEGAS_STRATA = 1e-8, 4e-8
FOAM_POINT, FOAM_AXIS = 1e-7, 5e-9
NETWORK_MULTIPLY_ADD, NETWORK_AXIS = 1.5e-11, 1.5e-8
FLOW_MULTIPLY_ADD, FLOW_OUTPUT = 2e-11, 3e-9
USER_MAP_AXIS = 2e-8
FITTED_MODEL_POINT = 5e-6

# For each point, in integrands.
USER_FUNCTION_COLUMN = 1e-8
CROSS_SECTION_POINT, CUT = 1e-7, 4e-9
PDF_POINT, PDF_SUBPROCESS = 1.5e-7, 2e-8
CHANNEL_LEG, CHANNEL_FACTOR, CHANNEL_IMAGE = 3e-8, 8e-9, 1e-9
RECURSIVE_LEG, RECURSIVE_FACTOR = 3e-7, 1e-8
AMPLITUDE_POINT, AMPLITUDE_ITERATION, COLOUR_SUM_TERM = 3e-8, 7e-10, 3e-11
EXTERNAL_MATRIX_ELEMENT, MADGRAPH_SOURCE_BYTE = 1e-6, 2e-10

# Training and set-up.
JAX_START = 4.0
TRAINING_ROUND = 1e-3
FIT_GRADIENT_COLUMN, FIT_GRADIENT_PARAMETER = 4e-7, 7e-11
INSTRUCTION_SET_UP = 3e-5
NETWORK_GRADIENT_RATIO = 18
"""The cost of one point's gradient, in units of the cost of drawing it."""
FLOW_GRADIENT_RATIO = 8
"""The cost of a flow's two gradients for each new point, in the same units."""
