"""Generates LLVM IR for the kernels that `devices.native` plans, compiles it and runs it."""
