// The symbols whose meaning, or whose order of arguments, is not that of ATen's op of their name.
//
//   NAME NAME ...(parameters) = expression
//
// "F." is torch.nn.functional, and "*." is each of torch, ltorch, Tensor, F and aten. A parameter
// that the expression leaves out must have its default, if it has one. A last parameter named
// `rest` takes the remaining positional arguments. Of a name's definitions, the first that fits is
// used.
#include "ir/src/formats/thunder/symbols.h"

namespace graphopt::thunder {

std::string_view DefinitionsText() {
  return R"(
# Bookkeeping, which changes no value.
clear_collection clear_mutable_collection prims.sink(rest) = None
ltorch._set_grad_enabled_with_warning torch._C._set_grad_enabled(enabled) = None
ltorch.autocast_enter ltorch.autocast_exit(rest) = None
shallow_copy update_aliases prims.shallow_copy prims.update_aliases(a) = a
prims.device_put *.cuda *.cpu(a, rest) = a
shape prims.shape(a) = native.shape(a)

# Tensor subclasses are their inner tensors.
Float8Tensor Float8TrainingTensor(data, scale, rest) = native.subclass({'_data': data, '_scale': scale})
unflatten_tensor_subclass prims.unflatten_tensor_subclass(cls, inner, metadata) = native.subclass(inner)
flatten_tensor_subclass prims.flatten_tensor_subclass(a) = native.inner_tensors(a)

# Thunder's prims, and the names under which its PyTorch executor runs them. The other pointwise
# prims are ATen's.
prims.convert_element_type(a, dtype) = native.convert(a, dtype)
bitcast prims.bitcast(src, dtype) = aten.view(src, dtype)
copy_ prims.copy_(copy_from, copy_to) = aten.copy_(copy_to, copy_from)
prims.clone(a) = aten.clone(a)
prims.stride_order torch_stride_order_prim_impl(a, order) = aten.clone(a)
prims.div torch_div_prim_impl(a, b) = native.div(a, b)
prims.py_floordiv(a, b) = aten.div(a, b, rounding_mode='floor')
prims.py_abs(a) = aten.abs(a)
prims.ndtri(a) = aten.special_ndtri(a)
prims.erfcinv torch_erfcinv_impl(a) = aten.erfinv(aten.sub(1, a))
prims.full(shape, fill_value, dtype) = aten.full(shape, fill_value, dtype)
prims.empty(shape, dtype) = aten.full(shape, 0, dtype)
prims.uniform ltorch.uniform uniform(shape, minval, maxval, dtype) = aten.uniform(aten.full(shape, 0, dtype), minval, maxval)
prims.randn(shape, dtype) = aten.randn(shape, dtype)
prims.iota(length, start, step, dtype) = native.convert(aten.add(aten.mul(aten.arange(0, length), step), start), dtype)
prims.tensor_from_sequence torch.tensor ltorch.tensor(data, dtype=None) = native.constant(data, dtype)
prims.broadcast_in_dim(a, shape, broadcast_dimensions) = native.broadcast_in_dim(a, shape, broadcast_dimensions)
prims.reshape prims.view torch_prims_reshape_impl(a, shape) = aten.reshape(a, shape)
prims.transpose(a, permutation) = aten.permute(a, permutation)
prims.squeeze(a, dims) = aten.squeeze(a, dims)
prims.unfold(a, dim, size, step) = aten.unfold(a, dim, size, step)
prims.flip(a, dims) = aten.flip(a, dims)
prims.cat(tensors, dim) = aten.cat(tensors, dim)
prims.slice_prim torch_slice_prim_impl(a, start_indices, end_indices, strides=None) = native.slice(a, start_indices, end_indices, strides)
prims.pad torch_pad_prim_impl(a, padding_value, padding_config) = native.pad(a, padding_value, padding_config)
prims.copy_with_setitem copy_with_setitem_impl ltorch.setitem(a, index, value) = native.set_item(aten.clone(a), index, value)
prims.take(a, index, dim) = aten.index_select(a, dim, index)
prims.take_along_axis(a, index, dim) = aten.take_along_dim(a, index, dim)
prims.gather(a, index, dim) = aten.gather(a, dim, index)
prims.scatter(a, index, src, dim) = aten.scatter(a, dim, index, src)
prims.scatter_add(a, index, value, dim) = aten.scatter_add(a, dim, index, value)
prims.index_add(a, index, value, dim) = aten.index_add(a, dim, index, value)
prims.index_copy(a, index, value, dim) = aten.index_copy(a, dim, index, value)
prims.index_put(a, indices, values, accumulate) = aten.index_put(a, indices, values, accumulate)
prims.sum(a, dims) = native.sum(a, dims)
prims.prod torch._refs.prod(a, dims) = native.prod(a, dims)
prims.amax(a, dims) = aten.amax(a, dims)
prims.amin(a, dims) = aten.amin(a, dims)
prims.argmax(a, dim) = aten.argmax(a, dim)
prims.argmin(a, dim) = aten.argmin(a, dim)
prims.var(a, dims, correction) = aten.var(a, dims, correction=correction)
prims.var_mean(a, dims, correction) = aten.var_mean(a, dims, correction=correction)
prims.std(a, dims, correction) = aten.sqrt(aten.var(a, dims, correction=correction))
prims.topk(a, k, dim, largest, sorted) = aten.topk(a, k, dim, largest, sorted)
prims.sort ltorch.sort(a, dim=None, descending=False, stable=False) = aten.sort(a, stable=stable, dim=dim, descending=descending)
prims.matmul(a, b) = aten.matmul(a, b)
prims.linear(a, w, bias) = aten.linear(a, w, bias)
prims.convolution(a, weight, bias, stride, padding, dilation, transposed, output_padding, groups) = aten.convolution(a, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
prims.batch_norm(a, weight, bias, running_mean, running_var, training, momentum, eps) = aten.native_batch_norm(a, weight, bias, running_mean, running_var, training, momentum, eps)
prims.embedding F.embedding ltorch.embedding(input, weight, padding_idx, max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False) = aten.embedding(weight, input)
prims.embedding F.embedding ltorch.embedding(input, weight) = aten.embedding(weight, input)
prims.embedding_backward *.embedding_backward(grad, indices, num_weights, padding_idx, scale_grad_by_freq, sparse=False) = aten.embedding_dense_backward(grad, indices, num_weights, padding_idx, scale_grad_by_freq)

# Functions whose result takes its type from an argument.
*.zeros *.empty(rest, dtype=None) = aten.full(native.sizes(rest), 0.0, dtype)
*.ones(rest, dtype=None) = aten.full(native.sizes(rest), 1.0, dtype)
*.full_like(a, fill_value, dtype=None) = aten.full(native.shape(a), fill_value, native.dtype(a, dtype))
*.zeros_like *.empty_like(a, dtype=None) = aten.full_like(a, 0, dtype)
*.ones_like(a, dtype=None) = aten.full_like(a, 1, dtype)
*.new_full(a, size, fill_value, dtype=None) = aten.full(size, fill_value, native.dtype(a, dtype))
*.new_zeros *.new_empty(a, rest, dtype=None) = aten.new_full(a, native.sizes(rest), 0, dtype)
*.new_ones(a, rest, dtype=None) = aten.new_full(a, native.sizes(rest), 1, dtype)
torch.arange ltorch.arange(start, end=None, step=1, dtype=None) = aten.arange(start, end, step, dtype)
torch.arange ltorch.arange(end, stop=None, step=1, dtype=None) = aten.arange(0, end, step, dtype)
*.view_as *.reshape_as(a, other) = aten.reshape(a, native.shape(other))
*.expand_as(a, other) = aten.expand(a, native.shape(other))
*.type_as(a, other) = native.convert(a, native.dtype(other))
Tensor.to ltorch.to(a, rest, dtype=None, copy=False) = native.convert(a, native.dtype(a, rest, dtype))
Tensor.to ltorch.to(a, rest, dtype=None, copy=True) = aten.clone(native.convert(a, native.dtype(a, rest, dtype)))

# Functions that Python or Thunder names or orders in a way of its own.
Tensor.__getitem__ ltorch.getitem(a, key) = native.get_item(a, key)
Tensor.__setitem__ ltorch.setitem_(a, key, value) = native.set_item(a, key, value)
Tensor.where(a, condition, other) = aten.where(condition, a, other)
ltorch._softmax(a, dim, dtype=None) = aten.softmax(a, dim, dtype)
ltorch.log_softmax_backward(g, output, dim, dtype) = aten._log_softmax_backward_data(g, output, dim, dtype)
ltorch.argsort(a, dim=None, descending=False, stable=False) = aten.sort(a, stable=stable, dim=dim, descending=descending)[1]
ltorch.adaptive_avg_pool2d_backward(g, a) = aten._adaptive_avg_pool2d_backward(g, a)
ltorch.vector_norm(x, ord=2, dim=None, keepdim=False, dtype=None) = aten.linalg_vector_norm(x, ord, dim, keepdim, dtype)
*.logsigmoid(a) = aten.log_sigmoid(a)
F.unfold(input, kernel_size, dilation=1, padding=0, stride=1) = aten.im2col(input, kernel_size, dilation, padding, stride)
F.batch_norm ltorch.batch_norm(input, running_mean=None, running_var=None, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5) = aten.batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]
F.instance_norm ltorch.instance_norm(input, running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True, momentum=0.1, eps=1e-5) = aten.instance_norm(input, weight, bias, None, None, use_input_stats, momentum, eps, False)
F.dropout ltorch.dropout(input, p=0.5, training=True, inplace=False) = aten.dropout(input, p, training)
F.cross_entropy ltorch.cross_entropy triton_crossentropy(input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean', label_smoothing=0.0) = aten.cross_entropy_loss(input, target, weight, reduction, ignore_index, label_smoothing)
F.nll_loss(input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean') = aten.nll_loss_nd(input, target, weight, reduction, ignore_index)
ltorch.nll_loss(a, target, weight=None, ignore_index=None, reduction='mean') = aten.nll_loss_nd(a, target, weight, reduction, ignore_index)
torch_nll_loss_backward_impl ltorch.nll_loss_backward(g, a, target, weight, reduction, ignore_index, total_weight) = native.nll_loss_backward(g, a, target, weight, reduction, ignore_index, total_weight)
F.mse_loss ltorch.mse_loss(input, target, size_average=None, reduce=None, reduction='mean') = aten.mse_loss(input, target, reduction)
ltorch.max_pool1d(a, kernel_size, stride=None, padding=0, dilation=1, return_indices=False, ceil_mode=False) = aten.max_pool1d(a, kernel_size, stride, padding, dilation, ceil_mode)
ltorch.max_pool2d(a, kernel_size, stride=None, padding=0, dilation=1, return_indices=False, ceil_mode=False) = aten.max_pool2d(a, kernel_size, stride, padding, dilation, ceil_mode)
ltorch.max_pool3d(a, kernel_size, stride=None, padding=0, dilation=1, return_indices=False, ceil_mode=False) = aten.max_pool3d(a, kernel_size, stride, padding, dilation, ceil_mode)
max_pool2d_with_indices(a, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False) = aten.max_pool2d_with_indices(a, kernel_size, stride, padding, dilation, ceil_mode)
max_pool3d_with_indices(a, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False) = aten.max_pool3d_with_indices(a, kernel_size, stride, padding, dilation, ceil_mode)
max_pool2d_with_indices_backward(g, a, kernel_size, stride, padding, dilation, ceil_mode, indices) = aten.max_pool2d_with_indices_backward(g, a, kernel_size, stride, padding, dilation, ceil_mode, indices)
max_pool3d_with_indices_backward(g, a, kernel_size, stride, padding, dilation, ceil_mode, indices) = aten.max_pool3d_with_indices_backward(g, a, kernel_size, stride, padding, dilation, ceil_mode, indices)

# Attention as the GPU executors run it. The backward asks for the forward's statistics again, since
# each kernel lays them out in its own way, and the two calls merge.
shared.attention(q, k, v, mask, is_causal, scale) = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, mask, scale)
shared.attention_backward(g, q, k, v, out, mask, is_causal, scale) = aten._scaled_dot_product_flash_attention_for_cpu_backward(g, q, k, v, out, shared.attention(q, k, v, mask, is_causal, scale)[1], 0.0, is_causal, mask, scale)
cudnn_sdpa_fwd sdpaex_grad_forward_scaled_dot_product_efficient_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None) = shared.attention(q, k, v, attn_mask, is_causal, scale)[0], _workspace, _workspace, _workspace
sdpafx_grad_forward_scaled_dot_product_efficient_attention(q, k, v, dropout_p=0.0, is_causal=False, scale=None) = shared.attention(q, k, v, None, is_causal, scale)[0], _workspace, _workspace, _workspace, _workspace, _workspace, _workspace, _workspace, _workspace
cudnn_sdpa_bwd(g, q, k, v, mask=None, dropout_p=0.0, is_causal, out, stats, seed, offset, scale=None, cat_grad_qkv=False) = shared.attention_backward(g, q, k, v, out, None, is_causal, scale)
cudnn_sdpa_bwd(g, q, k, v, mask, dropout_p=0.0, is_causal, out, stats, seed, offset, scale=None, cat_grad_qkv=False) = native.append(shared.attention_backward(g, q, k, v, out, mask, is_causal, scale), _workspace)
cudnn_sdpa_bwd(g, q, k, v, mask=None, dropout_p=0.0, is_causal, out, stats, seed, offset, scale=None, cat_grad_qkv=True) = aten.cat(shared.attention_backward(g, q, k, v, out, None, is_causal, scale), 1)
sdpaex_scaled_dot_product_efficient_attention_backward(g, q, k, v, mask, out, stats, seed, offset, dropout_p=0.0, is_causal, scale=None) = native.append(shared.attention_backward(g, q, k, v, out, mask, is_causal, scale), _workspace)
sdpafx_scaled_dot_product_efficient_attention_backward(g, q, k, v, out, stats, cum_q, cum_k, max_q, max_k, dropout_p=0.0, is_causal, seed, offset, scale=None) = shared.attention_backward(g, q, k, v, out, None, is_causal, scale)
)";
}

}  // namespace graphopt::thunder
