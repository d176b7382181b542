"""The optimizers. Each follows PyTorch's of the same name."""

import math
from collections.abc import Sequence

import numpy as np

from zyxc.errors import SettingError
from zyxc.nn.arguments import require_between, require_choice
from zyxc.optim.groups import Options
from zyxc.optim.optimizer import STEP, Groups, Moments, Optimizer
from zyxc.tensor.tensor import Tensor

_FLAGS = {"amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov"}


class SGD(Optimizer):
    """Gradient descent, with optional momentum.

    >>> weight = Tensor([1.0])
    >>> SGD(learning_rate=0.5).update([weight], [Tensor([1.0])])
    >>> weight.tolist()
    [0.5]
    """

    def __init__(
        self,
        learning_rate: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        param_groups: Groups = (),
    ) -> None:
        super().__init__(
            learning_rate,
            param_groups,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def _checked(self, options: Options) -> Options:
        options = _plain(self, options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise SettingError(
                "SGD: nesterov needs a positive momentum and no dampening, "
                f"got {options['momentum']} and {options['dampening']}"
            )
        return options

    def _state_names(self, options: Options) -> Sequence[str]:
        if not options["momentum"]:
            return []
        return [STEP, "momentum_buffer"] if options["dampening"] else ["momentum_buffer"]

    def _factors(self, options: Options, rate: Tensor, step: Tensor | None) -> Sequence[Tensor]:
        if step is None:
            return [rate]
        return [rate, 1 - (step > 1).to(step.dtype) * options["dampening"]]  # none at first

    def _stepped(
        self, options: Options, value: Tensor, gradient: Tensor, moments: Moments, *factors: Tensor
    ) -> Tensor:
        rate, *damped = factors
        direction = gradient = _with_decay(options, value, gradient)
        if momentum := options["momentum"]:
            pushed = gradient * damped[0] if damped else gradient
            direction = _keep(moments, "momentum_buffer", momentum, pushed)
            if options["nesterov"]:
                direction = gradient + direction * momentum
        return value - rate * direction


class Adam(Optimizer):
    """Steps scaled by running averages of the gradient and of its square."""

    def __init__(
        self,
        learning_rate: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        param_groups: Groups = (),
    ) -> None:
        super().__init__(
            learning_rate,
            param_groups,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _checked(self, options: Options) -> Options:
        others = dict(options)
        betas = others.pop("betas")
        if np.shape(betas) != (2,) or not all(0 <= beta < 1 for beta in betas):
            raise SettingError(
                f"{type(self).__name__}: betas must be two numbers, each at least 0 and below 1, "
                f"got {betas}"
            )
        return {"betas": tuple(map(float, betas)), **_plain(self, others)}

    def _state_names(self, options: Options) -> Sequence[str]:
        return [STEP, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * options["amsgrad"]]

    def _factors(self, options: Options, rate: Tensor, step: Tensor | None) -> Sequence[Tensor]:
        assert step is not None
        first, second = (_bias_correction(beta, step) for beta in options["betas"])
        # Multiplying the fraction through by this leaves one root and one division per element.
        root = second.sqrt()
        factors = [rate * root / first, root * options["eps"]]
        if options["decoupled_weight_decay"] and options["weight_decay"]:
            factors.append(1 - rate * options["weight_decay"])
        return factors

    def _stepped(
        self, options: Options, value: Tensor, gradient: Tensor, moments: Moments, *factors: Tensor
    ) -> Tensor:
        step_size, eps, *decayed = factors
        if decayed:
            value = value * decayed[0]
        else:
            gradient = _with_decay(options, value, gradient)
        first, second = options["betas"]
        mean = _keep(moments, "exp_avg", first, gradient * (1 - first))
        square = _keep_square(moments, "exp_avg_sq", second, gradient)
        if options["amsgrad"]:
            square = moments["max_exp_avg_sq"] = moments["max_exp_avg_sq"].maximum(square)
        return value - step_size * (mean / (square.sqrt() + eps))


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters instead of joining the gradient."""

    def __init__(
        self,
        learning_rate: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        param_groups: Groups = (),
    ) -> None:
        settings = learning_rate, betas, eps, weight_decay, amsgrad
        super().__init__(
            *settings, maximize=maximize, decoupled_weight_decay=True, param_groups=param_groups
        )


class RMSprop(Optimizer):
    """Steps scaled by a running average of the gradient's square."""

    def __init__(
        self,
        learning_rate: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        param_groups: Groups = (),
    ) -> None:
        super().__init__(
            learning_rate,
            param_groups,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    def _checked(self, options: Options) -> Options:
        require_between(self, 0, 1, alpha=options["alpha"])
        return _plain(self, options)

    def _state_names(self, options: Options) -> Sequence[str]:
        optional = {"grad_avg": options["centered"], "momentum_buffer": options["momentum"]}
        return ["square_avg", *(name for name, is_used in optional.items() if is_used)]

    def _stepped(
        self, options: Options, value: Tensor, gradient: Tensor, moments: Moments, *factors: Tensor
    ) -> Tensor:
        (rate,), alpha = factors, options["alpha"]
        gradient = _with_decay(options, value, gradient)
        square = _keep_square(moments, "square_avg", alpha, gradient)
        if options["centered"]:
            mean = _keep(moments, "grad_avg", alpha, gradient * (1 - alpha))
            square = square - mean * mean
        direction: Tensor = gradient / (square.sqrt() + options["eps"])
        if options["momentum"]:
            direction = _keep(moments, "momentum_buffer", options["momentum"], direction)
        return value - rate * direction


def _plain(optimizer: Optimizer, options: Options) -> Options:
    """`options` as booleans and floats, none of which may be negative."""
    require_choice(optimizer, (False, True), **{n: v for n, v in options.items() if n in _FLAGS})
    require_between(optimizer, 0, **{n: v for n, v in options.items() if n not in _FLAGS})
    return {name: (bool if name in _FLAGS else float)(value) for name, value in options.items()}


def _with_decay(options: Options, value: Tensor, gradient: Tensor) -> Tensor:
    decay: float = options["weight_decay"]
    return gradient + value * decay if decay else gradient


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """`1 - beta**step`, without the cancellation that costs it most of its digits."""
    return -(step * (math.log(beta) if beta else -math.inf)).expm1()


def _keep(moments: Moments, name: str, decay: float, addition: Tensor) -> Tensor:
    """Decay a moment and add to it."""
    moment = moments[name] * decay + addition
    return _flushed(moments, name, moment, moment.abs())


def _keep_square(moments: Moments, name: str, decay: float, gradient: Tensor) -> Tensor:
    moment = moments[name] * decay + gradient * gradient * (1 - decay)
    return _flushed(moments, name, moment, moment)


def _flushed(moments: Moments, name: str, moment: Tensor, magnitude: Tensor) -> Tensor:
    # A moment whose gradient stays zero decays into subnormals, which are slow on some CPUs.
    smallest_normal = float(np.finfo(moment.dtype.numpy).smallest_normal)
    moments[name] = Tensor.where(magnitude < smallest_normal, 0.0, moment)
    return moments[name]
