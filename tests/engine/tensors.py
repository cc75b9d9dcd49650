import numpy as np
import paddle


def parameter(values, dtype="float32", **attributes):
    values = np.asarray(values, "float64" if dtype == "float64" else "float32")
    holder = paddle.nn.Layer()
    holder.weight = holder.create_parameter(values.shape, paddle.ParamAttr(**attributes), str(values.dtype))
    holder.weight.set_value(values)
    holder.to(dtype=dtype)
    return holder.weight


def backward(parameters, gradients, scaler=None):
    """Give each parameter its gradient, or none for None."""
    for tensor, gradient in zip(parameters, gradients):
        tensor.clear_gradient(False)
        if gradient is not None:
            dtype = "float64" if tensor.dtype == paddle.float64 else "float32"
            loss = (tensor.astype(dtype) * paddle.to_tensor(np.asarray(gradient, dtype))).sum()
            (scaler.scale(loss) if scaler else loss).backward()


def read(tensor):
    return tensor.astype("float64" if tensor.dtype == paddle.float64 else "float32").numpy().astype("float64")
