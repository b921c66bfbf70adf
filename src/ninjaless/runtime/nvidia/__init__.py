"""The one way onto an NVIDIA GPU: source becomes a cubin with no GPU at hand, and one launcher runs every cubin."""
