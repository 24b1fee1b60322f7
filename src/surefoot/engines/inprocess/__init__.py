"""Engines that surefoot runs itself, and the weights that they load."""
