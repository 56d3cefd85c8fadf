"""Which operators print which assert. One text often serves several."""

from __future__ import annotations

import re

# A pattern over "kernel condition", and the operators behind it. The first match wins.
_PRINTED_BY = [
    (r"srcIndex < srcSelectDimSize", "index_select embedding"),
    (r"vectorized gather kernel", "embedding index_select gather index"),
    (r"scatter add", "scatter_add index_add scatter_reduce"),
    (r"scatter gather kernel", "gather scatter scatter_add scatter_reduce index_select embedding"),
    (r"idx_dim < index_size", "scatter one_hot gather scatter_add"),
    (r"indexValue < src\.sizes", "gather"),
    (r"indexValue < tensor\.sizes", "scatter scatter_add one_hot"),
    (r"index < sizes\[i\]", "index index_put"),
    (r"index_select\(\)", "index_select"),
    (r"embedding_renorm_", "embedding_renorm_"),
    (r"EmbeddingBag|input\[emb\] < numRows|end >= begin", "embedding_bag"),
    (r"dstAddDimSize", "index_add index_reduce"),
    (r"index_copy_\(\)|dstCopyDimSize", "index_copy"),
    (r"idx >= -self_dim_size|dstFillDimSize", "index_fill"),
    (r"cuda_take_put_kernel|(idx|linearIndex) >= -size$", "take put"),
    (r"totalElements <= srcSize", "masked_scatter"),
    (r"< n_classes", "nll_loss cross_entropy"),
    (r"target_k < dim", "multi_margin_loss"),
    (r"(input|target)_val >= zero|input >= 0\. &&", "binary_cross_entropy"),
    (r"one_hot:", "one_hot"),
    (r"probability tensor|[mM]ultinomial|cumdist|val < zero|val,? (>= )?zero", "multinomial"),
    (r"_isnan\(val\)|_isinf\(val\)|sum > accZero", "multinomial"),
    (r"0 <= p\d && p\d <= 1", "bernoulli"),
    (r"Poisson rate", "poisson"),
    (r"normal expects", "normal"),
    (r"repeat >= 0|result_size == cumsum_ptr", "repeat_interleave"),
    (r"outputImageSize", "max_unpool2d max_unpool3d"),
    (r"fractional_max_pool", "fractional_max_pool2d_backward fractional_max_pool3d_backward"),
    (r"lengths_data\[", "segment_reduce"),
    (r"cond && message", "_validate_compressed_sparse_indices"),
    (r"gemm dimension|offset to be less than|dynamic dimension byte size", "_grouped_mm"),
    (r"_assert_async_cuda_kernel (input\[0\] != 0)?$", "_assert_async index_put"),
    (r"_assert_async_cuda_kernel", "_assert_async"),
]


def operators_printing(condition: str, kernel: str) -> tuple[str, ...]:
    """The operators whose kernels have this condition; none if it is not torch's own."""
    text = f"{kernel} {condition}"
    names = next((names for pattern, names in _PRINTED_BY if re.search(pattern, text)), "")
    return tuple(f"aten.{name}" for name in names.split())
