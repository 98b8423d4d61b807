"""How long tests wait for what should happen. Raise RANKLINK_TEST_SLOWNESS on a slow machine."""

import os

SLOWNESS = float(os.environ.get("RANKLINK_TEST_SLOWNESS", "1"))
PATIENCE = 30 * SLOWNESS
"""For one step."""
JOB_PATIENCE = 100 * SLOWNESS
"""For a whole job or command."""
TICK = 0.005 * SLOWNESS
"""Between two looks at a condition, each of which takes time from what it waits for."""
