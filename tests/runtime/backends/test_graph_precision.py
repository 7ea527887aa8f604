import onnx


def test_fp16_graph_connects_uint8_tensors_only_to_cast_nodes(tiny_bundle, thin_bundle):
    """TensorRT rejects any other operator on uint8."""
    for path in (tiny_bundle / "encoder.fp16.onnx", thin_bundle / "network.fp16.onnx"):
        graph = onnx.load(path, load_external_data=False).graph
        uint8_names = {
            value.name
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8
        }
        actual = {node.op_type for node in graph.node if uint8_names & {*node.input, *node.output}}
        assert actual == {"Cast"}
