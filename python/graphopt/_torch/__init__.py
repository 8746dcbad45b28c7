"""The parts that import torch."""
