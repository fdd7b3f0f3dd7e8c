"""Jobs whose own code sets CUDA_VISIBLE_DEVICES, which would take them off the GPUs of their lease."""
