"""A model that reads a row in one pass, as an ONNX graph with the stock model's inputs and outputs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.data.media.audio import RATE
from snugfit.errors import ModelError
from snugfit.inference.runtimes import ONNX_FILE
from snugfit.models.hub import quietly
from snugfit.models.layers import stacks
from snugfit.models.source import Head, Model, ModelSource
from snugfit.utils import extras

# A protobuf file holds 2 GiB.
_LARGEST_WHOLE_FILE = 1.8 * 2**30
_OPSET = 20
_OUTPUTS = {Head.ANSWERS: ["start_logits", "end_logits"], Head.STATES: ["last_hidden_state"]}


class _Graph(nn.Module):
    def __init__(self, model: Model, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        found = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(found[name] for name in self.outputs)


def write(source: ModelSource, head: Head, folder: Path, int8: bool) -> None:
    onnxscript = extras.require("onnxscript", "export", "Export to ONNX")
    extras.require("onnxruntime", "export", "Export to ONNX")
    model = source.load_trained(head)
    with quietly():
        model.set_attn_implementation("eager")
    model.config.use_cache = False
    example = _example(source, head)
    graph = _Graph(model, list(example), _OUTPUTS.get(head, ["logits"])).eval()
    if head is Head.LABELS:
        _trim_last_layer(graph, list(example.values()))
    traced = _trace(graph, list(example.values()), source.name)
    if int8:
        from snugfit.exporting.quantize import quantize

        quantize(traced.graph)
        onnxscript.optimizer.remove_unused_nodes(traced)
    for node in traced.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    is_large = sum(value.const_value.nbytes for value in traced.graph.initializers.values()) > _LARGEST_WHOLE_FILE
    onnxscript.ir.save(traced, folder / ONNX_FILE, external_data=f"{ONNX_FILE}.data" if is_large else None)


def _example(source: ModelSource, head: Head) -> dict[str, Tensor]:
    """A clip's graph takes no attention mask, so the clips of a batch must be of one length."""
    if head is Head.IMAGE_LABELS:
        encoded = source.tokenizer([np.zeros((64, 64, 3), np.uint8)] * 3, return_tensors="np")
    elif head is Head.AUDIO_LABELS:
        encoded = source.tokenizer([np.zeros(RATE, np.float32)] * 3, sampling_rate=RATE, return_attention_mask=False)
    else:
        encoded = source.tokenizer(["Rows of unequal length .", "One .", "And a third ."], padding=True)
    return {name: torch.from_numpy(np.array(rows)) for name, rows in encoded.items()}


@torch.no_grad()
def _trim_last_layer(graph: _Graph, example: list[Tensor]) -> None:
    """In BERT's line the head reads one token, and nothing mixes tokens after the last layer's first norm."""
    layers = [layer for stack in stacks(graph.model) for layer in stack]
    norms = [part for layer in layers[-1:] for part in layer.modules() if isinstance(part, nn.LayerNorm)]
    if norms and graph.model.config.model_type in ("bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2"):
        expected = graph(example)[0]
        hook = norms[0].register_forward_pre_hook(lambda module, inputs: inputs[0][:, :1])
        if not torch.allclose(graph(example)[0], expected, atol=1e-4):
            hook.remove()


def _trace(graph: _Graph, example: list[Tensor], name: str) -> Any:
    try:
        with _silenced():
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=graph.inputs,
                output_names=graph.outputs,
                dynamic_shapes=([{0: "batch"} | ({1: "sequence"} if one.dim() == 2 else {}) for one in example],),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ModelError(
            f"torch cannot export {name} to ONNX ({cause}). You can serve the model without exporting it: snugfit serve"
        ) from None
    assert program
    return program.model


@contextmanager
def _silenced() -> Iterator[None]:
    """Each part of the exporter has a log of its own."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
