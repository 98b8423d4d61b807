"""Runs a recipe as one rank, and saves the weights that it ends with."""

import os
import runpy
import sys

import torch

model = runpy.run_path(sys.argv[1])["model"]
torch.save(model.state_dict(), f"weights{os.environ['RANK']}.pt")
