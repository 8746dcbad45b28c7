"""The parts of compare_runtimes.py."""
