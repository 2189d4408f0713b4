"""The OpInfos of the quick run, each of which must reach ORT."""

IN_ORT = """
    F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d F.adaptive_max_pool3d
    F.alpha_dropout F.avg_pool1d F.avg_pool2d F.avg_pool3d F.batch_norm F.binary_cross_entropy
    F.binary_cross_entropy_with_logits F.celu F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d
    F.conv_transpose3d F.cosine_similarity F.cross_entropy F.dropout F.dropout2d F.dropout3d F.elu F.embedding
    F.feature_alpha_dropout:with_train F.feature_alpha_dropout:without_train F.gelu F.glu F.group_norm F.hardsigmoid
    F.hardswish F.hardtanh F.huber_loss F.instance_norm F.interpolate:area F.interpolate:bicubic
    F.interpolate:bilinear F.interpolate:linear F.interpolate:nearest F.interpolate:trilinear F.kl_div F.l1_loss
    F.layer_norm F.leaky_relu F.linear F.linear_cross_entropy F.linear_cross_entropy:chunked
    F.linear_cross_entropy:chunked_none F.local_response_norm F.logsigmoid F.margin_ranking_loss F.max_pool1d
    F.max_pool2d F.max_pool3d F.mish F.mse_loss F.multi_head_attention_forward F.multilabel_soft_margin_loss
    F.nll_loss F.normalize F.one_hot F.pad:circular F.pad:constant F.pad:reflect F.pad:replicate F.pairwise_distance
    F.pixel_shuffle F.pixel_unshuffle F.poisson_nll_loss F.prelu F.relu F.relu6 F.rms_norm
    F.scaled_dot_product_attention F.selu F.silu F.smooth_l1_loss F.softmin F.softplus F.softsign F.tanhshrink
    F.threshold F.triplet_margin_loss F.triplet_margin_with_distance_loss F.upsample_bilinear F.upsample_nearest T
    __getitem__ abs add addcdiv addcmul addmm all amax amin any arange baddbmm bitwise_and bitwise_not bitwise_or
    bitwise_xor bmm bool broadcast_to cartesian_prod cat ceil chunk constant_pad_nd cos cumsum
    div:no_rounding_mode dot einsum eq erf exp expand expand_as expm1 flip floor full full_like gather ge gradient
    gt index_add index_select isclose isinf isnan le lerp linspace log log10 log1p log2 log_softmax logical_and
    logical_not logical_or logical_xor logsumexp lt mT masked_fill matmul max:binary max:reduction_no_dim
    max:reduction_with_dim maximum mean min:binary min:reduction_no_dim min:reduction_with_dim minimum mm movedim
    mul mv nan_to_num narrow ne neg new_full new_ones new_zeros norm:fro ones ones_like outer permute ravel
    reciprocal repeat repeat_interleave reshape reshape_as roll round rsqrt rsub scalar_tensor scatter scatter_add
    select select_scatter sigmoid sign sin slice slice_scatter softmax split sqrt square squeeze squeeze:multiple
    stack std std:unbiased sub sum t take_along_dim tanh tensordot transpose tril triu true_divide unbind unflatten
    unsqueeze var var:unbiased var_mean view where zero_ zeros zeros_like
    F.adaptive_max_pool1d
""".split()  # noqa: SIM905
