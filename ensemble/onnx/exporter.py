"""model.onnx: a bundle's ensemble as one ONNX graph.

Tracing is slow, so each backbone architecture is traced once, as a function of its weights. The rest of the
ensemble is traced with calls to those functions, which are then inlined.
"""

import hashlib
import json
import logging
import warnings
from collections.abc import Generator, Hashable
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import optimize
from torch import Tensor, nn

from ensemble.artifacts.paths import ONNX_FILE
from ensemble.inference.classifier import Classifier
from ensemble.onnx.module import EnsembleModule
from tasks.data.resize import Shape
from tasks.models.backbone import Backbone
from tasks.recipe import BACKBONE_FIELDS
from tasks.runtime.errors import InputError
from tasks.runtime.messages import logger

OPSET = 20
DOMAIN = "ensemble_search"
MAX_INLINE_BYTES = 2**31 - 2**27  # Limit on inline weights; a protobuf cannot exceed 2 GiB.


def get_input_name(shape: Shape) -> str:
    return f"stacks_{shape.size}_{shape.fit}"


def write_onnx(bundle: Path) -> None:
    """Write model.onnx into `bundle`. Weights above MAX_INLINE_BYTES go to model.onnx.data."""
    classifier = Classifier(bundle, torch.device("cpu"))
    if classifier.covariates:
        raise InputError(
            "The ensemble reads covariates, for which model.onnx has no input. Export without --onnx, or "
            "repeat the run without --covariates."
        )
    backbones: list[Backbone] = []
    feature_counts: dict[Backbone, int] = {}

    def call_backbone(backbone: Backbone, images: Tensor) -> Tensor:
        name = f"{DOMAIN}::trunk{backbones.index(backbone)}"
        shape = (images.shape[0], feature_counts[backbone])
        return torch.onnx.ops.symbolic(name, [images], dtype=torch.float32, shape=shape, version=1)

    module = EnsembleModule(classifier, call_backbone)
    functions: dict[Hashable, ir.Function] = {}
    bodies = []
    for name, models in module.loaded_models.items():
        candidate = classifier.models[name].candidate
        first_backbone = models[0].network.trunk
        recipe = candidate.recipe
        backbone_fields = recipe.model_dump_json(include=set(BACKBONE_FIELDS))
        architecture = candidate.backbone, first_backbone.channel_count, backbone_fields
        if architecture not in functions:
            logger.info(f"Tracing {candidate.backbone} at {recipe.size} px")
            functions[architecture] = _trace_backbone(
                first_backbone, recipe.size, candidate.backbone, f"kind{len(functions)}"
            )
        for network, _ in models:
            backbones.append(network.trunk)
            bodies.append(functions[architecture])
            next_layer = network.neck if isinstance(network.neck, nn.Linear) else network.linear
            feature_counts[network.trunk] = next_layer.in_features

    logger.info("Tracing colorizations, heads and fusion")
    frame_count = classifier.record.encoding.channels
    examples = [torch.zeros(2, frame_count, shape.size, shape.size) for shape in module.shapes]
    model = _trace_module(module, examples, "The ensemble")
    optimize(model, num_iterations=1)  # A second pass takes as long, and runtimes optimize the graph again.
    for value, shape in zip(model.graph.inputs, module.shapes, strict=True):
        value.name = get_input_name(shape)
        value.shape = ir.Shape(["samples", frame_count, shape.size, shape.size])
    for output, (name, axes) in zip(model.graph.outputs, _list_outputs(classifier).items(), strict=True):
        output.name = name
        output.shape = ir.Shape(axes)
    _inline_backbones(model, backbones, bodies)
    model.metadata_props.update(_build_metadata(classifier))
    weight_bytes = sum(
        value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value
    )
    ir.save(
        model,
        bundle / ONNX_FILE,
        external_data=f"{ONNX_FILE}.data" if weight_bytes > MAX_INLINE_BYTES else None,
    )


def _list_outputs(classifier: Classifier) -> dict[str, list[str | int]]:
    """Return the shape of each output of `EnsembleModule`."""
    ensemble = classifier.ensemble
    shapes: dict[str, list[str | int]] = {"probabilities": ["samples", len(ensemble.classes)]}
    if ensemble.unit:
        shapes["unit_probabilities"] = [1, len(ensemble.classes)]
    if ensemble.threshold is not None:
        shapes["prediction"] = [1 if ensemble.unit else "samples"]
    return shapes


def _trace_module(module: nn.Module, examples: list[Tensor], description: str) -> ir.Model:
    shapes = torch.export.ShapesCollection()
    samples = torch.export.Dim.DYNAMIC
    for example in examples:
        shapes[example] = {0: samples}
    try:
        with _suppress_warnings(), torch.no_grad():
            program = torch.export.export(module.eval(), tuple(examples), dynamic_shapes=shapes)
            converted = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    except Exception as error:  # An unsupported layer can raise any exception type in the tracer.
        cause = (str(error.__cause__ or error) or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{description} cannot be written as ONNX ({cause}). Export without --onnx."
        ) from error
    assert converted
    return converted.model


@contextmanager
def _suppress_warnings() -> Generator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _trace_backbone(backbone: Backbone, size: int, backbone_name: str, name: str) -> ir.Function:
    """Trace `backbone` as an ONNX function of the images, followed by its named tensors."""
    model = _trace_module(
        backbone, [torch.zeros(2, backbone.channel_count, size, size)], f"The backbone {backbone_name}"
    )
    tensors = _get_named_tensors(backbone)
    for key in [key for key in model.graph.initializers if key in tensors]:
        value = model.graph.initializers.pop(key)
        value.const_value = None  # Otherwise the optimizer treats this fold's values as constants.
        model.graph.inputs.append(value)
    optimize(model)
    for value in list(model.graph.initializers.values()):
        constant = ir.node("Constant", [], {"value": value.const_value})
        model.graph.insert_before(model.graph[0], constant)
        value.replace_all_uses_with(constant.outputs[0])
    model.graph.initializers.clear()
    return ir.Function(DOMAIN, name, graph=model.graph, attributes=[])


def _get_named_tensors(backbone: Backbone) -> dict[str, Tensor]:
    return dict(backbone.named_parameters(remove_duplicate=False)) | dict(
        backbone.named_buffers(remove_duplicate=False)
    )


def _inline_backbones(model: ir.Model, backbones: list[Backbone], bodies: list[ir.Function]) -> None:
    initializers: dict[Hashable, ir.Value] = {}  # Keyed by content, since frozen members share weights.
    for node in model.graph:
        if node.domain == DOMAIN:
            index = int(node.op_type.removeprefix("trunk"))
            body = bodies[index]
            tensors = _get_named_tensors(backbones[index])
            node.resize_inputs(len(body.inputs))
            for input_index, parameter in enumerate(body.inputs[1:], 1):
                array = tensors[str(parameter.name)].detach().numpy()
                key = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
                if key not in initializers:
                    initializers[key] = ir.val(f"trunk{index}.{parameter.name}", const_value=ir.tensor(array))
                    model.graph.register_initializer(initializers[key])
                node.replace_input_with(input_index, initializers[key])
            node.op_type = body.name
            model.functions[body.identifier()] = body
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # Removes stack traces, which contain local paths.
    )(model)
    # Inlined copies share symbolic dimension names, although their batch sizes may differ.
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def _build_metadata(classifier: Classifier) -> dict[str, str]:
    encoding = classifier.record.encoding
    entries: dict[str, Any] = {
        "classes": classifier.record.classes,
        "inputs": {get_input_name(shape): shape._asdict() for shape in sorted(classifier.shapes)},
        "encoding": encoding.model_dump(),
    } | classifier.ensemble.model_dump(include={"positive", "threshold"}, exclude_none=True)
    description = (
        f"Each input holds the same samples, as float32 (samples, {encoding.channels}, size, size), with the "
        f"{encoding.bits}-bit values of the files, unscaled. Resize each frame with an antialiased bilinear "
        "filter. The fit 'squash' stretches it to the square; 'pad' keeps its proportions, centres it and "
        "fills the margins with the median of its edge. `probabilities` is (samples, classes). If present, "
        "`unit_probabilities` pools the whole batch, and `prediction` is the class index after the threshold."
    )
    return {key: json.dumps(value) for key, value in entries.items()} | {"description": description}
