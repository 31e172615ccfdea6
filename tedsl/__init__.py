"""Write the math of a loss once; get fused, verified CPU and GPU kernels with its gradient."""
