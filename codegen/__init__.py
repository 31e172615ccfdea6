"""From a schedule to loop IR, and from loop IR to LLVM IR or CUDA C."""
