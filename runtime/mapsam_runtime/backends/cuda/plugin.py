"""The masked cross-attention kernel as a TensorRT `IPluginV3`."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from mapsam_runtime.backends.cuda.kernel import launch_kernel

NAME, VERSION, NAMESPACE = "MaskedCrossAttention", "1", "mapsam"
FIELD_NAMES = ("heads", "double_softmax")
VARIANT = "fp16-plugin"  # The bundle's graph variant that contains the plugin node


def build_node_attributes(head_count: int, double_softmax: bool) -> dict[str, Any]:
    """TensorRT's parser uses these ONNX attributes to find the plugin and set its fields."""
    fields = dict(zip(FIELD_NAMES, (head_count, int(double_softmax)), strict=True))
    return {"plugin_version": VERSION, "plugin_namespace": NAMESPACE, **fields}


@cache
def register_plugin(trt: ModuleType) -> Any:
    """Registers the plugin's creator with `tensorrt` or `tensorrt_lean`, once, and returns it."""
    creator = _define_creator_class(trt)()
    trt.get_plugin_registry().register_creator(creator, NAMESPACE)
    return creator


class _PluginMixin:
    """Inputs: FP16 queries (N, Q, C), keys and values (N, K, C), and FP32 mask logits (N, K)."""

    trt: Any
    field_values: list[np.ndarray]

    def get_capability_interface(self, capability: Any) -> Any:
        return self

    def clone(self) -> Any:
        return type(self)(self.field_values)  # type: ignore[call-arg]

    def attach_to_context(self, context: Any) -> Any:
        return self.clone()

    def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
        return [input_types[0]]

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        return [self.trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, index: int, tensors: list[Any], input_count: int) -> bool:
        expected_type = self.trt.float32 if index == 3 else self.trt.float16
        tensor = tensors[index].desc
        return bool(tensor.type == expected_type and tensor.format == self.trt.TensorFormat.LINEAR)

    def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
        """No state depends on the shapes; `enqueue` reads them."""

    def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
        """No state depends on the shapes."""

    def set_tactic(self, tactic: int) -> None:
        """There is only one tactic."""

    def get_fields_to_serialize(self) -> Any:
        return _build_fields(self.trt, self.field_values)

    def enqueue(
        self,
        input_descriptors: list[Any],
        output_descriptors: list[Any],
        inputs: list[int],
        outputs: list[int],
        workspace: int,
        stream: int,
    ) -> None:
        query_shape, key_shape = input_descriptors[0].dims, input_descriptors[1].dims
        head_count, double_softmax = (int(value[0]) for value in self.field_values)
        dimensions = query_shape[0], head_count, query_shape[1], key_shape[1]
        launch_kernel([*inputs, outputs[0]], *dimensions, double_softmax, stream)


def _build_fields(trt: Any, field_values: list[np.ndarray]) -> Any:
    """The fields point into `field_values`, which must outlive them."""
    pairs = zip(FIELD_NAMES, field_values, strict=True)
    fields = [trt.PluginField(name, value, trt.PluginFieldType.INT32) for name, value in pairs]
    return trt.PluginFieldCollection(fields)


def _define_creator_class(trt: Any) -> Any:
    # The lean runtime cannot build engines, and lacks `IPluginV3OneBuild`.
    class_names = ("IPluginV3", "IPluginV3OneCore", "IPluginV3OneBuild", "IPluginV3OneRuntime")
    interfaces = [getattr(trt, name) for name in class_names if hasattr(trt, name)]

    class Plugin(_PluginMixin, *interfaces):  # type: ignore[misc]
        def __init__(self, field_values: list[np.ndarray]) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.trt, self.field_values, self.num_outputs = trt, field_values, 1

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self._field_values = [np.zeros(1, np.int32) for _ in FIELD_NAMES]
            self.field_names = _build_fields(trt, self._field_values)

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
            buffers = {field.name: field.data for field in fields}
            return Plugin([np.frombuffer(buffers[key], np.int32, 1).copy() for key in FIELD_NAMES])

    return Creator
