"""Exports an architecture in each form, with eager PyTorch's results."""

import copy
import json
import math
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from .architectures import ARCHITECTURES, Inputs, is_hf

BatchNorm = nn.modules.batchnorm._BatchNorm

# A batch and a length to export at, and another pair at which the dynamic form runs.
EXPORT_SIZE, OTHER_SIZE = (2, 7), (3, 9)
MIN_TOLERANCE = 1e-5
# Some results are mostly rounding error, such as the gradient of a bias that softmax cancels. So a
# result may also be off by this multiple of the distance between PyTorch's own in f32 and in f64.
ROUNDING_FACTOR = 10


def randomize(model: nn.Module) -> None:
    """Fresh models have zero biases and near-uniform attention, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
        for norm in model.modules():
            if isinstance(norm, BatchNorm):
                norm.running_mean.normal_(std=0.2)
                norm.running_var.uniform_(0.5, 1.5)


def gradients(result: Tensor, labels: Tensor, parameters: dict[str, Tensor]) -> list[Tensor]:
    """Gives the loss of taking the result's last dim as logits, then the parameters' gradients."""
    loss = F.cross_entropy(result.flatten(0, -2), labels)
    trained = [parameters[name] for name in sorted(parameters) if parameters[name].requires_grad]
    found = torch.autograd.grad(loss, trained, allow_unused=True)
    return [loss.detach(), *(gradient for gradient in found if gradient is not None)]


def eager_results(model: nn.Module, inputs: Inputs, labels: Tensor | None) -> dict[str, Tensor]:
    outputs, prefix = [model(**inputs)], "state."
    if labels is not None:
        outputs = gradients(outputs[0], labels, dict(model.named_parameters()))
        prefix += "model."  # Where a TrainingStep keeps it.
    results = {f"output_{i}": output for i, output in enumerate(outputs)}
    return results | {prefix + name: buffer for name, buffer in model.named_buffers()}


def weight_gradients(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """Of a loss that weighs each element of the result differently. Unused weights have none."""
    result = model(**inputs).flatten()
    loss = result @ torch.arange(len(result)).cos().to(result.dtype)
    named = model.named_parameters(remove_duplicate=False)
    trained = {name: weight for name, weight in named if weight.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    return {f"gradient.{name}": g for name, g in zip(trained, found, strict=True) if g is not None}


def tolerance(result: Tensor, in_f64: Tensor) -> float:
    if not result.is_floating_point():
        return 0
    own_error = ((result - in_f64).norm() / result.double().norm()).item()
    return max(MIN_TOLERANCE, ROUNDING_FACTOR * own_error if math.isfinite(own_error) else 0)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    dense = torch.contiguous_format
    save_file({k: v.detach().clone(memory_format=dense) for k, v in tensors.items()}, path)


class TrainingStep(nn.Module):
    """The forward pass, the loss and the backward pass of a model, as ATen calls."""

    def __init__(self, model: nn.Module, names: list[str], given: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.model = model

        def step(state: dict[str, Tensor], *given: Tensor) -> list[Tensor]:
            result = functional_call(model, state, (), dict(zip(names, given[:-1], strict=True)))
            return gradients(result, given[-1], {name: state[name] for name in trained})

        trained = dict(model.named_parameters())
        self.step = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(
            self.state(), *given
        )

    def state(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def forward(self, *given: Tensor) -> list[Tensor]:
        return self.step(self.state(), *given)


class Architecture:
    def __init__(self, name: str, eager: bool = False) -> None:
        """With `eager`, a model of transformers writes its attention out."""
        torch.manual_seed(0)
        make_model, make_inputs = ARCHITECTURES[name]
        self.name = name
        self.model = (make_model(eager=eager) if is_hf(make_model) else make_model()).eval()
        randomize(self.model)
        self.inputs, self.other_inputs = make_inputs(*EXPORT_SIZE), make_inputs(*OTHER_SIZE)

    @cached_property
    def exported(self) -> ExportedProgram:
        return torch.export.export(self.model, (), self.inputs)

    def dynamic(self) -> ExportedProgram:
        shapes = torch.export.ShapesCollection()
        for name, tensor in self.inputs.items():
            pairs = zip(tensor.shape, self.other_inputs[name].shape, strict=True)
            shapes[tensor] = [Dim.STATIC if a == b else Dim.AUTO for a, b in pairs]
        program = torch.export.export(self.model, (), self.inputs, dynamic_shapes=shapes)
        # PyTorch's own check of the guards fails on keyword arguments, so compare the results.
        module = program.module(check_guards=False)
        try:
            inputs = self.other_inputs
            torch.testing.assert_close(module(**inputs), self.model(**inputs), rtol=1e-4, atol=1e-4)
        except (AssertionError, RuntimeError):
            # A model that loops over the length, or picks its padding by it, frees only the batch.
            self.other_inputs = ARCHITECTURES[self.name][1](OTHER_SIZE[0], EXPORT_SIZE[1])
            module(**self.other_inputs)
        return program

    def joint(self, model: nn.Module, labels: Tensor) -> ExportedProgram:
        given = (*self.inputs.values(), labels)
        # With oneDNN on, an LSTM traces to that library's own op and its private workspace.
        with torch.backends.mkldnn.flags(enabled=False):
            step = TrainingStep(copy.deepcopy(model), list(self.inputs), given)
        return torch.export.export(step, given)

    def write(self, form: str, folder: Path) -> None:
        model, inputs, labels = copy.deepcopy(self.model), self.inputs, None
        match form:
            case "default":
                program = self.exported
            case "core":
                program = self.exported.run_decompositions()
            case "dynamic":
                program, inputs = self.dynamic(), self.other_inputs
            case _:
                logits = model(**inputs).flatten(0, -2)
                labels = torch.randint(logits.shape[1], logits.shape[:1])
                for norm in model.modules():
                    if isinstance(norm, BatchNorm):
                        norm.train()
                program = self.joint(model, labels)

        wide_inputs = {k: v.double() if v.is_floating_point() else v for k, v in inputs.items()}
        in_f64 = eager_results(copy.deepcopy(model).double(), wide_inputs, labels)
        expected = eager_results(model, inputs, labels)
        given = [*inputs.values(), *([] if labels is None else [labels])]
        folder.mkdir(parents=True, exist_ok=True)
        program.example_inputs = None
        torch.export.save(program, folder / "model.pt2")
        names = program.graph_signature.user_inputs
        save_tensors(dict(zip(names, given, strict=True)), folder / "inputs.safetensors")
        save_tensors(expected, folder / "expected.safetensors")
        bounds = {name: tolerance(result, in_f64[name]) for name, result in expected.items()}
        if labels is None:
            wide = weight_gradients(copy.deepcopy(model).double(), wide_inputs)
            bounds |= {k: tolerance(g, wide[k]) for k, g in weight_gradients(model, inputs).items()}
        graphs = (m.graph for m in program.graph_module.modules() if hasattr(m, "graph"))
        nodes = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
        case: dict[str, Any] = {
            "about": f"{self.name} at a toy size with random weights, in the {form} form.",
            "made_with": {"torch": torch.__version__},
            "tolerance": {"default": MIN_TOLERANCE} | bounds,
            "ops": dict(sorted(Counter(str(node.target) for node in nodes).items())),
        }
        # Last, since it marks the case as complete.
        (folder / "case.json").write_text(json.dumps(case, indent=1) + "\n")
