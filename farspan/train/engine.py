"""The DeepSpeed engine around a decoder, and the whole of our use of DeepSpeed's insides.

DeepSpeed is not told of sp. It sees every rank as data parallel, so ZeRO shards over them all.
"""

import gc
import io
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from farspan.config.schema import Config
from farspan.device import dtype_of
from farspan.kernels import sizes
from farspan.model import lora
from farspan.model.decoder import Block, Decoder
from farspan.model.weights import Weights
from farspan.parallel import ranks
from farspan.plan import compute
from farspan.train import room
from farspan.train.order import InOrder

MOMENTS = ("exp_avg", "exp_avg_sq")
TORCH_LINEAR = F.linear


@cache
def _deepspeed(device_type: str) -> Any:
    """Imported once the device is known, because it would otherwise choose one for itself."""
    os.environ["DS_ACCELERATOR"] = device_type
    os.environ.setdefault("LOCAL_RANK", "0")
    with redirect_stdout(sys.stderr):  # its log keeps the stream that it finds, and stdout is for results
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # It would spend 30 s compiling an operation that training never calls.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    return deepspeed


def deepspeed_config(config: Config, dtype: torch.dtype, device: torch.device, compile: bool) -> dict[str, Any]:
    bucket = sizes.bucket(compute.trained_parameters(config))
    zero: dict[str, Any] = {
        "stage": config.parallel.zero,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "overlap_comm": True,  # a bucket travels while the backward pass fills the next; ZeRO-1 ignores it in bf16
    }
    if config.parallel.zero < 3:
        zero["reduce_scatter"] = False  # its own is an all-reduce too, of a copy of the bucket
    else:
        # Weights are fetched a layer ahead and let go at once: keeping them is what stages 1 and 2 are for.
        zero["stage3_prefetch_bucket_size"] = compute.layer_matrices(config.model)
        zero["stage3_max_live_parameters"] = 2 * compute.parameters(config.model)  # so that it never holds back
        zero["stage3_max_reuse_distance"] = 0
        zero["stage3_param_persistence_threshold"] = 0
        # torch's linear keeps a view that holds on to the gathered matrix. The compiler keeps only the parameter.
        zero["memory_efficient_linear"] = not compile
    if config.parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,  # `Engine.backward` says where a step ends
        "gradient_clipping": config.train.clip,
        # Under ZeRO-1, each bf16 gradient joins the fp32 sum as soon as it is made, and is freed.
        "bf16": {"enabled": dtype == torch.bfloat16, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # its own Adam needs a compiler
        "timers": {"throughput": {"enabled": False}},  # they wait for the GPU
    }


class Engine:
    def __init__(self, config: Config, weights: Weights | None, frozen: Weights | None = None) -> None:
        """Every rank must call it, and every method. With no weights, `load_weights` must follow.

        Under LoRA, `weights` gives the adapters, and `frozen` the rest if `weights` does not.
        """
        self.config, self.device, self.layout = config, ranks.connect(), ranks.layout(config.parallel.sp)
        self.dtype = dtype_of(config.train.precision, self.device)
        self.compile = self.device.type == "cuda" if config.train.compile is None else config.train.compile
        self.budget, self.shelf = room.claim(config, self.device)
        self.updates = 0  # Adam's count, which leaves out skipped steps

        self._deepspeed = _deepspeed(self.device.type)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls, not ours
        self._deepspeed.init_distributed(dist.get_backend())
        groups = self._deepspeed.utils.groups
        if groups._WORLD_GROUP is None:  # its own copy of the world would give up after NCCL's 10 minutes
            groups._WORLD_GROUP = dist.new_group(timeout=ranks.PATIENCE)
        settings = deepspeed_config(config, self.dtype, self.device, self.compile)
        decoder = self._decoder(settings)
        self.parameters = {name: p for name, p in decoder.named_parameters() if p.requires_grad}  # those that train
        self._adam = self._optimizer()
        with redirect_stdout(io.StringIO()):  # its bf16 optimizer prints memory figures
            self.model, self._zero, _, _ = self._deepspeed.initialize(
                model=decoder, optimizer=self._adam, config=settings
            )
        self._in_order = self._fix_gradient_order()
        self._start_adam()
        if weights:
            self.load_weights(weights)
        if config.train.lora.rank:
            source = frozen or weights
            assert source, "a checkpoint of LoRA holds only the adapters"
            self._load_frozen(decoder, source)

    def _decoder(self, settings: dict[str, Any]) -> Decoder:
        """Without values, and on the device from the start. Under ZeRO-3 no rank ever has it whole."""
        stage3 = self.config.parallel.zero == 3
        building = self._deepspeed.zero.Init(config_dict_or_path=settings) if stage3 else torch.device("meta")
        with building:
            decoder = Decoder(self.config.model, self.compile)
            if self.config.train.lora.rank:
                lora.add_adapters(decoder, self.config.train.lora)
        if self.config.train.recompute:
            decoder.recompute(self.budget.keep_attention)
        if not stage3:
            return decoder.to(self.dtype).to_empty(device=self.device)
        # A block is gathered as one, so there are no hooks inside it to break the compiled graphs.
        self._deepspeed.utils.set_z3_leaf_modules(decoder, [Block])
        # The loss reads the output matrix without calling its module.
        self._deepspeed.zero.register_external_parameter(decoder, decoder.output)
        return decoder

    def _optimizer(self) -> torch.optim.AdamW:
        train = self.config.train
        groups: dict[tuple[float, str], list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 keeps the shape aside
            decay = train.weight_decay if len(shape) == 2 else 0.0
            # DeepSpeed lays a group's weights end to end, and compiled kernels assume that each starts on 16 bytes.
            # So a weight whose size would shift the next one has a group to itself.
            shifts_the_next = shape.numel() * self.dtype.itemsize % 16 != 0
            group = name if shifts_the_next else "shared"
            groups.setdefault((decay, group), []).append(parameter)
        listed = [{"params": parameters, "weight_decay": decay} for (decay, _), parameters in groups.items()]
        return torch.optim.AdamW(listed, betas=(train.beta1, train.beta2), fused=True)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradient of `loss`. The ranks' gradients are averaged. `last` marks a step's final call."""
        self.model.set_gradient_accumulation_boundary(last)
        self.model.backward(loss, scale_wrt_gas=False)
        assert not self._in_order or self._in_order.is_idle, "every parameter gets a gradient in every pass"

    def step(self, lr: float) -> float:
        """The gradient's norm before clipping. If that is not finite, nothing has changed."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        self.model.step()
        norm = math.inf if self._zero.overflow else float(self.model.get_global_grad_norm())
        if math.isfinite(norm):
            self.updates += 1
        return norm

    def whole(self, moment: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """The fp32 weights, or one of Adam's MOMENTS, gathered one parameter at a time."""
        for name, parameter in self.parameters.items():
            if moment is None:
                yield name, self._deepspeed.utils.safe_get_full_fp32_param(parameter)
            else:
                yield name, self._deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)

    def load_weights(self, weights: Weights) -> None:
        for name, parameter in self.parameters.items():
            self._keep_own(parameter, weights(name), None)
        if self.config.parallel.zero < 3:
            self._zero.update_lp_params()

    def load_moments(self, read: Callable[[str, str], Tensor], updates: int) -> None:
        self.updates = updates
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        for name, parameter in self.parameters.items():
            for moment in MOMENTS:
                self._keep_own(parameter, read(name, moment), moment)

    def close(self) -> None:
        """Free its memory for the next stage's engine."""
        self.shelf.close()
        self.model.destroy()
        F.linear = TORCH_LINEAR  # ZeRO-3 puts its own there
        self.__dict__.clear()
        gc.collect()

    def _fix_gradient_order(self) -> InOrder | None:
        """ZeRO-1 and 2 fill their buckets in the order in which gradients arrive, and take it to be every rank's.

        Autograd promises no such thing where the ranks' graphs differ, as when only one skips tokens with no target.
        They would then sum the gradients of different parameters. ZeRO-3 reduces a block in one fixed order.
        """
        if not isinstance(self._zero, self._deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer):
            return None
        last_layer_first = list(self.parameters.values())[::-1]
        self._zero.process_gradients = InOrder(last_layer_first, self._zero.process_gradients)
        return self._zero.process_gradients

    def _start_adam(self) -> None:
        # Adam makes its state in its first step, but a resume fills it before that and a skipped step never gets there.
        stage3 = self.config.parallel.zero == 3
        if stage3:
            flats = self._zero.fp32_partitioned_groups_flat
        else:
            flats = [group["params"][0] for group in self._adam.param_groups]
        for flat in flats:
            count = torch.zeros((), dtype=torch.float32, device=flat.device)
            self._adam.state[flat] = {"step": count, **{moment: torch.zeros_like(flat) for moment in MOMENTS}}
        if not stage3:
            self._zero._lazy_init_hp_params_optimizer_state()

    def _keep_own(self, parameter: Any, value: Tensor, moment: str | None) -> None:
        if self.config.parallel.zero < 3:
            parameter.set_full_hp_param(value, moment)
            return
        # DeepSpeed's own setter fails on a tensor whose size the ranks do not divide.
        own = self._partition(parameter, value)
        self._zero.set_local_hp_param(own, parameter, moment)
        if moment is None:
            parameter.ds_tensor.data.copy_(own)

    def _partition(self, parameter: Any, value: Tensor) -> Tensor:
        """The part of a value that this rank holds under ZeRO-3."""
        size = parameter.ds_tensor.numel()
        own = value.flatten()[size * self.layout.rank :][:size]
        return F.pad(own, (0, size - len(own)))

    def _load_frozen(self, decoder: Decoder, weights: Weights) -> None:
        """Frozen weights have no fp32 copy, so they are written where the model reads them."""
        parameter: Any
        for name, parameter in decoder.named_parameters():
            if parameter.requires_grad:
                continue
            if self.config.parallel.zero == 3:
                parameter.ds_tensor.data.copy_(self._partition(parameter, weights(name)))
            else:
                parameter.data.copy_(weights(name))
