"""A stand-in GPU for a PyTorch without CUDA.

Its tensors report `cuda:0` and compute on the CPU, so CUDA's autocast, the loss scaler and every branch on the device
run as on a GPU. It refuses what CUDA refuses, and counts the copies that would make the host wait. It has no kernels,
no TF32, no memory limit, no NCCL and no second device.

A process cannot get rid of it, so tests start one of their own: `python -m support.gpu SCRIPT [ARGUMENTS]`.
"""
