"""Quantised tensors in the form that DeepGEMM's calls take."""

from octavo.compat import deep_gemm


def pair(x, by_column=False):
    return x.codes, deep_gemm.get_mn_major_tma_aligned_tensor(x.scales) if by_column else x.scales
