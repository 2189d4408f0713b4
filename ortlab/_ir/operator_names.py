"""Families of ATen operators, by name, that several stages ask about."""

RESHAPING = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
VIEWS = RESHAPING | {"alias", "detach", "expand", "expand_as", "permute", "transpose", "t", "slice", "narrow", "select"}
PLAIN_PRODUCTS = {"linear", "matmul", "mm", "bmm"}  # their factors come first
PRODUCTS_AFTER_ADDEND = {"addmm", "baddbmm"}
MATRIX_PRODUCTS = PLAIN_PRODUCTS | PRODUCTS_AFTER_ADDEND
PLAIN_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
CONVOLUTIONS = PLAIN_CONVOLUTIONS | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
