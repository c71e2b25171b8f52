"""Trains the learned descriptor. Needs the `train` extra; nothing else in ctloc imports PyTorch."""
