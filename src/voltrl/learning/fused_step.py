"""A loss, its gradient, clipping and the optimiser's step, as one compiled call.

TorchDynamo traces the loss, and before each call checks that nothing which it read has changed. Its
graph is then extended with the backward pass and the optimiser, and compiled as a whole.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from voltrl.learning import kernels
from voltrl.learning.optimizer_step import OptimizerStep

# Each shape of the arguments, and each branch of the loss, takes its own compiling.
_MOST_VARIANTS = 6

Grads = list[Tensor | None]
Differentiate = Callable[[list[Tensor], Sequence[Tensor], Tensor], tuple[Grads, list[Tensor]]]
"""From the weights, other inputs and a factor, to each weight's gradient and other results."""


class CannotFuse(Exception):
    """The step was not taken, and must be taken eagerly."""


@dataclass
class _Program:
    run: kernels.Kernel
    reached: list[int]
    """The places of the weights that get a gradient."""
    groups: list[int]
    """The optimiser's groups that those are in."""


class FusedStep:
    """Takes the gradient steps of one `fit`.

    Args:
        weights: all those that are trained.
        optimizer: or None to stop at the gradient, for DDP, a hook or another optimiser to take up.
        after_step: is given the gradient's length after each step that moved the weights.
    """

    def __init__(
        self,
        weights: list[Tensor],
        optimizer: OptimizerStep | None,
        after_step: Callable[[Tensor], None],
    ) -> None:
        self.weights, self.optimizer, self._after_step = weights, optimizer, after_step
        self._places = {id(weight): place for place, weight in enumerate(weights)}
        self._programs: dict[Hashable, _Program] = {}
        self._signatures: list[tuple[list[str], list[str]]] = []
        self._latest: tuple[_Program, Tensor] | None = None
        """The latest step's program, and its gradients end to end."""
        self.scale = torch.ones((), device=weights[0].device)
        """The factor on the loss that keeps gradients in half precision from vanishing."""
        # Dynamo keeps its graphs with a function's code, so each run needs a copy of that. It keeps
        # the backend for ever, which must therefore not keep the run.
        own = FunctionType(_call.__code__.replace(), globals())
        backend = partial(FusedStep._backend, cast(FusedStep, weakref.proxy(self)))
        self._traced = torch.compile(own, backend=backend, fullgraph=True, dynamic=False)

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> tuple[Tensor | None, Any]:
        """Take a step on a function that gives a loss and something else.

        Returns:
            None if the weights have moved, or else a loss whose `backward` gives the gradients that
            were found; and the function's second result.
        """
        try:
            loss, rest = self._traced(function, *arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            for frame in (getattr(error, "real_stack", None) or [])[-1:]:
                reason += f", at {frame.filename}:{frame.lineno}."
            raise CannotFuse(reason) from error
        except torch._dynamo.exc.FailOnRecompileLimitHit as error:
            raise CannotFuse("The loss has too many forms.") from error
        if self.optimizer:
            return None, rest
        grads = self._gradients()
        return _WithGradients.apply(loss, [*grads.values()], self.scale, *grads), rest

    def apply(self) -> None:
        """Take a step on gradients that were worked out eagerly. Only the optimiser is fused."""
        found = enumerate(weight.grad for weight in self.weights)
        grads = {place: grad.contiguous() for place, grad in found if grad is not None}
        places = tuple(grads)

        def given(weights: list[Tensor], inputs: Sequence[Tensor], _: Tensor) -> tuple[Grads, list]:
            known = dict(zip(places, inputs, strict=True))
            return [known.get(place) for place in range(len(weights))], []

        self._run(places, given, [*grads.values()])

    def show_gradients(self) -> None:
        """Leave the last step's gradients in each weight's `grad`, as an eager step does."""
        if self.optimizer and self._latest:
            grads = self._gradients()
            for weight in self.weights:
                weight.grad = grads.get(weight)

    def _gradients(self) -> dict[Tensor, Tensor]:
        assert self._latest is not None
        (program, flat), self._latest = self._latest, None
        weights = [self.weights[place] for place in program.reached]
        parts = flat.split([weight.numel() for weight in weights])
        return {w: part.view(w.shape) for w, part in zip(weights, parts, strict=True)}

    def _backend(self, forward: GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        inputs = sorted(f"{x.shape} {x.stride()} {x.dtype} {x.requires_grad}" for x in examples)
        signature = (inputs, [str(node.target) for node in forward.graph.nodes])
        if signature in self._signatures:
            raise CannotFuse(
                "The loss reads a Python value that changes from step to step. Keep it in a buffer."
            )
        if len(self._signatures) == _MOST_VARIANTS:
            raise CannotFuse("The loss has too many forms.")
        self._signatures.append(signature)
        slots = [n for n, x in enumerate(examples) if id(x) in self._places]
        others = [n for n in range(len(examples)) if n not in slots]
        if any(examples[n].requires_grad for n in others):
            raise CannotFuse("The loss is given a tensor that has a gradient and is no weight.")

        def run(*inputs: Tensor) -> list[Tensor]:
            # Dynamo takes any network of the same shape for the same one.
            places = tuple([self._places[id(inputs[n])] for n in slots])
            differentiate = partial(_differentiate, forward, dict(zip(slots, places, strict=True)))
            return self._run((forward, places), differentiate, [inputs[n] for n in others])

        return run

    def _run(
        self, key: Hashable, differentiate: Differentiate, inputs: list[Tensor]
    ) -> list[Tensor]:
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._compile(differentiate, inputs)
        if (optimizer := self.optimizer) is None:
            flat, *results = program.run([*self.weights, self.scale, *inputs])
        else:
            rates = kernels.numbers(optimizer.begin(program.groups), self.scale.device)
            flat, *results, norm = program.run([*self.weights, *optimizer.state, rates, *inputs])
            with torch.no_grad():
                optimizer.end(program.groups)
            self._after_step(norm)
        self._latest = program, flat
        return results

    def _compile(self, differentiate: Differentiate, inputs: list[Tensor]) -> _Program:
        optimizer, count, reached = self.optimizer, len(self.weights), list[int]()
        trained = [weight.requires_grad for weight in self.weights]
        kept = [*self.weights, *(optimizer.state if optimizer else ())]

        def step(*tensors: Tensor) -> tuple[Tensor, ...]:
            weights, state, numbers = (
                tensors[:count],
                tensors[count : len(kept)],
                tensors[len(kept)],
            )
            live = [w.detach().requires_grad_(x) for w, x in zip(weights, trained, strict=True)]
            scale = numbers.new_ones((), dtype=torch.float32) if optimizer else numbers
            with torch.enable_grad():
                found, results = differentiate(live, tensors[len(kept) + 1 :], scale)
            # Clipping is in place, and autograd may give several weights one tensor.
            grads = [x if x is None else x.clone() for x in found]
            reached[:] = [place for place, grad in enumerate(grads) if grad is not None]
            if optimizer:
                results.append(optimizer.descend([*weights], grads, [*state], numbers))
            return torch.cat([x.flatten() for x in grads if x is not None]), *results

        rates = self.scale.new_zeros(len(optimizer.groups)) if optimizer else self.scale
        examples = [x.detach() for x in (*kept, rates, *inputs)]
        try:
            with torch.no_grad():
                graph = make_fx(
                    step, kernels.DECOMPOSITIONS if self.scale.is_cpu else None, "fake"
                )(*examples)
                run = kernels.compiled(graph, examples, kept)
        except Exception as error:
            raise CannotFuse(str(error)) from error
        return _Program(run, reached, optimizer.groups_of(reached) if optimizer else [])


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _differentiate(
    forward: GraphModule,
    places: dict[int, int],
    weights: list[Tensor],
    inputs: Sequence[Tensor],
    scale: Tensor,
) -> tuple[Grads, list[Tensor]]:
    """Run a traced loss and its backward pass. `places` says which of its inputs are weights."""
    others, slots = iter(inputs), range(len(places) + len(inputs))
    results = forward(*(weights[places[n]] if n in places else next(others) for n in slots))
    if len(losses := [x for x in results if x.requires_grad]) != 1:
        raise CannotFuse("The loss keeps a tensor that has a gradient. Detach that.")
    trained = [weight for weight in weights if weight.requires_grad]
    found = iter(torch.autograd.grad(losses[0] * scale, trained, allow_unused=True))
    grads = [next(found) if weight.requires_grad else None for weight in weights]
    # Copies, since a result may be a view of a weight that is about to move.
    return grads, [x.detach().clone() for x in results]


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients are known, for Lightning's `backward` to deliver."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], scale: Tensor, *_: Tensor) -> Tensor:
        ctx.grads, ctx.scale = grads, scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(ctx.grads, factors[0].sum() / ctx.scale)
