"""Where `verify` and the runtimes' own debuggers rank a layer that was harmed on purpose.

    python -m benchmarks.ranking FLOAT_MODEL SAMPLES.npy LAYER:HARM ...

LAYER is an ONNX node's name, or a TFLite operator's index, and the harms are those of
tests/harmed_models.py. An ONNX model's input must be named x. For TFLite, install
ai-edge-quantizer. Each debugger orders the layers by the SQNR that it reports.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnxruntime.quantization import qdq_loss_debug as debug

import qtool

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harmed_models import harmed_onnx, quantize_tflite


def rank(sqnr, culprits):
    """The best place that one of the harmed layer's tensors has, worst first."""
    order = sorted(sqnr, key=sqnr.get)
    places = [order.index(name) + 1 for name in culprits if name in order]
    return f"{min(places)} of {len(order)}" if places else "not listed"


def with_onnx_runtime(original, quantized, samples, name, harm):
    harmed_onnx(original, quantized, samples, name, harm, per_channel=harm != "outlier")
    nodes = onnx.load(original).graph.node
    (node,) = (node for node in nodes if node.name == name)
    clamps = [n for n in nodes if n.op_type in ("Relu", "Clip") and n.input[0] == node.output[0]]
    outputs = [each.output[0] for each in (node, *clamps)]
    seen = []
    for path in (quantized, original):
        debug.modify_model_output_intermediate_tensors(path, f"{path}.all")
        seen.append(debug.collect_activations(f"{path}.all", ({"x": x[None]} for x in samples)))
    errors = debug.compute_activation_error(debug.create_activation_matching(*seen))
    weights = debug.compute_weight_error(debug.create_weight_matching(original, quantized))
    return name, {
        "weights": rank({n: db for n, db in weights.items() if n in weights_of(nodes)}, node.input),
        "each rounding": rank({n: e["qdq_err"] for n, e in errors.items()}, outputs),
        "against float": rank({n: e.get("xmodel_err", 999) for n, e in errors.items()}, outputs),
    }


def weights_of(nodes):
    return {node.input[1] for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")}


def with_litert(original, quantized, samples, number, harm):
    from ai_edge_quantizer import model_validator
    from ai_edge_quantizer.utils.validation_utils import ValidationErrorMetric

    quantize_tflite(original, quantized, samples, int(number), harm)
    contents = [with_signature(path) for path in (original, quantized)]
    data = {"main": [{"x": x[None]} for x in samples]}
    found = model_validator.compare_model(
        *contents, data, [ValidationErrorMetric.SNR], None, False, 1
    )
    found = found.get_signature_comparison_result("main")
    graph = schema.ModelT.InitFromPackedBuf(contents[0]).subgraphs[0]
    names, operator = [t.name.decode() for t in graph.tensors], graph.operators[int(number)]
    own = [names[index] for index in (*operator.inputs[1:2], operator.outputs[0])]
    kernels = {names[each.inputs[1]] for each in graph.operators if len(each.inputs) == 3}
    tensors = found.intermediate_tensors | found.output_tensors
    return own[-1], {
        "weights": rank(
            {n: e["snr"] for n, e in found.constant_tensors.items() if n in kernels}, own
        ),
        "against float": rank({name: error["snr"] for name, error in tensors.items()}, own[-1:]),
    }


def with_signature(path):
    """LiteRT's debugger runs a model by a signature, which older files lack."""
    from tflite_models import Builder

    b, signature = Builder(), schema.SignatureDefT(signatureKey="main")
    b.model = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    b.graph, b.model.signatureDefs = b.model.subgraphs[0], [signature]
    signature.inputs = [schema.TensorMapT("x", b.graph.inputs[0])]
    signature.outputs = [schema.TensorMapT("y", b.graph.outputs[0])]
    return b.build()


def main(model, samples, *cases):
    suffix = Path(model).suffix
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            paths = shutil.copyfile(model, f"{folder}/float{suffix}"), f"{folder}/int8{suffix}"
            debugged = with_onnx_runtime if suffix == ".onnx" else with_litert
            node, theirs = debugged(*paths, np.load(samples), *case.rsplit(":", 1))
            layers = qtool.verify(*paths, input=samples)["layers"]
        ours = rank({layer["node"]: -layer["share"] for layer in layers}, [node])
        worst = f"{layers[0]['share']:.0%}, {layers[0]['cause']['kind']}"
        print(f"{Path(model).stem} {case}: qtool {ours} ({worst}); {theirs}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
