"""torchrun, with workers that are forked from it and so need not import PyTorch for seconds."""

import gc
import importlib
import sys

gc.disable()
importlib.import_module("torch._dynamo")
torchrun = importlib.import_module("torch.distributed.run")
gc.freeze()
gc.enable()
torchrun.main(["--run-path", "--start-method=fork", *sys.argv[1:]])
