"""The process of one rank that `ranks.Launcher` starts."""

import inspect
import os
import pickle
import sys
from pathlib import Path

import numpy as np

import ranklink
from tests.tools.inside import forbid_ptrace

# Forked ranks would otherwise draw the same numbers.
np.random.seed()
function = pickle.loads(Path(sys.argv[1]).read_bytes())
if os.environ.get("TEST_FORBID_PTRACE"):
    forbid_ptrace()
if is_given_a_group := bool(inspect.signature(function).parameters):
    with ranklink.init() as group:
        result = function(group)
else:
    result = function()
Path(sys.argv[2]).write_bytes(pickle.dumps(result))
if is_given_a_group:
    # Taking the interpreter down costs as much as most tests. Ranks that join themselves cover it.
    sys.stdout.flush()
    os._exit(0)
