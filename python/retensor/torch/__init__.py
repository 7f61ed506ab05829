"""PyTorch's parameter functions under their own names, on retensor's engine."""

from torch.__future__ import (
    get_overwrite_module_params_on_conversion,
    get_swap_module_params_on_conversion,
    set_overwrite_module_params_on_conversion,
    set_swap_module_params_on_conversion,
)

from ._convert import convert_module, to_empty
from ._flat import FlatParameters, flatten_params, flatten_tensors
from ._inputs import clone_inputs, convert_cuda, do_input_map, to_device
from ._load import load_into
from ._vector import (
    CopyPlan,
    parameters_to_vector,
    tensor_list_to_vector,
    vector_to_parameter_list,
    vector_to_parameters,
)
from ._walk import IncompatibleKeys

__all__ = [
    "CopyPlan",
    "FlatParameters",
    "IncompatibleKeys",
    "clone_inputs",
    "convert_cuda",
    "convert_module",
    "do_input_map",
    "flatten_params",
    "flatten_tensors",
    "get_overwrite_module_params_on_conversion",
    "get_swap_module_params_on_conversion",
    "load_into",
    "parameters_to_vector",
    "set_overwrite_module_params_on_conversion",
    "set_swap_module_params_on_conversion",
    "tensor_list_to_vector",
    "to_device",
    "to_empty",
    "vector_to_parameter_list",
    "vector_to_parameters",
]
