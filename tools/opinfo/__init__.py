"""The parts of check_opinfo.py. Only `capture`, `record` and `write_back` import PyTorch."""
