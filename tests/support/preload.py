"""Imported once by the fork server of `Processes`, so that each child process starts quickly."""

import gc

from fedledger_node.training.warm_up import warm_up_kernels

warm_up_kernels()
gc.freeze()
