"""INT4, MXFP4 and NVFP4 weights."""
