"""The cl device: OpenCL C kernels, and the host code that builds and feeds them."""
