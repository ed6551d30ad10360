"""Apply each frozen batch norm to its convolution's kernel, which is much smaller than the convolution's output."""

import keras
from keras import layers, ops

from spudsort_tools.networks.mobilenet import Tensor


def fuse_frozen_norms(network: keras.Model) -> keras.Model:
    """Return a model that shares the weights of `network`, and has the same outputs and gradients."""
    frozen_norms = [
        layer for layer in network.layers if isinstance(layer, layers.BatchNormalization) and not layer.trainable
    ]
    norms_by_input_id = {id(batch_norm.input): batch_norm for batch_norm in frozen_norms}

    def call_layer(layer: layers.Layer, x: Tensor, **call_options: object) -> Tensor:
        if batch_norm := norms_by_input_id.get(id(layer.output)):
            return _FusedConvBatchNorm(layer, batch_norm)(x)
        return x if layer in frozen_norms else layer(x, **call_options)

    return keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call_layer)


class _FusedConvBatchNorm(layers.Layer):
    def __init__(self, convolution: layers.Layer, batch_norm: layers.BatchNormalization) -> None:
        super().__init__(dtype=convolution.dtype_policy)
        self.convolution = convolution
        self.batch_norm = batch_norm
        self.built = True

    def call(self, x: Tensor) -> Tensor:
        convolution = self.convolution
        batch_norm = self.batch_norm
        gain = batch_norm.gamma * ops.rsqrt(batch_norm.moving_variance + batch_norm.epsilon)
        bias = ops.cast(batch_norm.beta - gain * batch_norm.moving_mean, x.dtype)
        gain = ops.cast(gain, x.dtype)
        if isinstance(convolution, layers.Conv2D):
            output = ops.conv(x, convolution.kernel * gain, convolution.strides, convolution.padding)
        else:
            output = ops.depthwise_conv(x, convolution.kernel * gain[:, None], convolution.strides, convolution.padding)
        return ops.add(output, bias)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return self.convolution.compute_output_shape(shape)
