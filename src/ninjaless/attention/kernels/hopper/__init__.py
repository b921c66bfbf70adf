"""Gluon kernels for sm_90, with TMA, wgmma and warp specialization. They take the portable kernels' arguments."""
