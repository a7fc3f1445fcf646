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
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from farspan.config.schema import Config, ParallelConfig
from farspan.device import dtype_of
from farspan.kernels import sizes
from farspan.model.decoder import Decoder
from farspan.model.weights import Weights, shapes
from farspan.parallel import ranks

with redirect_stdout(sys.stderr):  # its log keeps the stream that it finds, and stdout is for results
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    import deepspeed
    import deepspeed.runtime.zero.muon.muon_optimizer  # ZeRO would, later and slower; it loads torch's compiler

MOMENTS = ("exp_avg", "exp_avg_sq")


def deepspeed_config(config: Config, dtype: torch.dtype, bucket: int) -> dict[str, Any]:
    zero = {"stage": config.parallel.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    # Its "reduce-scatter" is an all-reduce too, of a copy of the bucket.
    stages12 = {"reduce_scatter": False}
    # Weights are fetched a layer ahead and let go at once: keeping them is what stages 1 and 2 are for.
    stage3 = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": torch.cuda.is_available()}}
    return {
        "train_micro_batch_size_per_gpu": 1,  # `Engine.backward` says where a step ends
        "gradient_clipping": config.train.clip,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero
        | (stage3 if config.parallel.zero == 3 else stages12)
        | (offload if config.parallel.offload else {}),
        "zero_force_ds_cpu_optimizer": False,  # its own Adam needs a compiler
        "timers": {"throughput": {"enabled": False}},  # they wait for the GPU
    }


def _norm(gradients: list[Tensor], *_: Any, **__: Any) -> Tensor:
    """Of a group's gradient over all ranks. DeepSpeed's own copies it to fp64; short dot products need no copy."""
    pieces = [piece for gradient in gradients for piece in gradient.detach().float().flatten().split(2**16)]
    squares = torch.stack([piece @ piece for piece in pieces]).sum(dtype=torch.float64)
    dist.all_reduce(squares)
    return squares.sqrt().float()


class Engine:
    def __init__(self, config: Config, weights: Weights | None) -> None:
        """Every rank must call it, and every method. With no weights, `load_weights` must follow."""
        self.config, self.device, self.layout = config, ranks.connect(), ranks.layout(config.parallel.sp)
        self.dtype = dtype_of(config.train.precision, self.device)
        self.compile = self.device.type == "cuda" if config.train.compile is None else config.train.compile
        self.updates = 0  # Adam's count, which leaves out skipped steps

        os.environ.setdefault("LOCAL_RANK", "0")
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls, not ours
        # It would spend 30 s compiling an operation that training never calls.
        vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
        deepspeed.init_distributed(dist.get_backend())
        shape, on_gpu = shapes(config.model), self.device.type == "cuda"
        bucket = sizes.bucket(sum(map(math.prod, shape.values())), on_gpu)
        settings = deepspeed_config(config, self.dtype, bucket)
        with deepspeed.zero.Init(config_dict_or_path=settings) if config.parallel.zero == 3 else nullcontext():
            decoder = Decoder(config.model, config.train.recompute, self.compile)
        self.parameters = dict(decoder.named_parameters())

        # ZeRO copies, clips and updates a group at a time. A CPU does that twice as fast if the group stays in cache.
        matrices = {name: size.numel() for name, size in shape.items() if len(size) == 2}
        decays = [(names, config.train.weight_decay) for names in sizes.runs(matrices, math.inf if on_gpu else bucket)]
        groups = [
            {"params": [self.parameters[name] for name in names], "weight_decay": decay}
            for names, decay in [*decays, ([name for name in shape if name not in matrices], 0.0)]
        ]
        self._adam = torch.optim.AdamW(groups, betas=(config.train.beta1, config.train.beta2), fused=True)
        with redirect_stdout(io.StringIO()):  # its bf16 optimizer prints memory figures
            self.model, self._zero, _, _ = deepspeed.initialize(model=decoder, optimizer=self._adam, config=settings)
        if not on_gpu:
            self._zero.get_grad_norm_direct = _norm
        if self.layout.world == 1 and self.dtype == torch.float32 and config.parallel == ParallelConfig(zero=1):
            # With no rank to send the gradients to, it would only copy them twice.
            self._zero.reduce_ready_partitions_and_remove_grads = lambda *_: None
        self._start_adam()
        if weights:
            self.load_weights(weights)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradient of `loss`. The ranks' gradients are averaged. `last` marks a step's final call."""
        self.model.set_gradient_accumulation_boundary(last)
        self.model.backward(loss, scale_wrt_gas=False)

    def step(self, lr: float) -> float:
        """The gradient's norm before clipping. If that is not finite, nothing has changed."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        self.model.step()
        norm = math.inf if self._zero.overflow else float(self.model.get_global_grad_norm())
        self.updates += math.isfinite(norm)
        return norm

    def whole(self, moment: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """The fp32 weights, or one of Adam's MOMENTS, gathered one parameter at a time."""
        for name, parameter in self.parameters.items():
            if moment is None:
                yield name, deepspeed.utils.safe_get_full_fp32_param(parameter)
            else:
                yield name, deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)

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
        self.model.destroy()
        self.__dict__.clear()
        gc.collect()

    def _start_adam(self) -> None:
        # Adam makes its state in its first step, but a resume fills it before that and a skipped step never gets there.
        stage3 = self.config.parallel.zero == 3
        flats = self._zero.fp32_partitioned_groups_flat if stage3 else [g["params"][0] for g in self._adam.param_groups]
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
        size = parameter.ds_tensor.numel()
        own = value.flatten()[size * self.layout.rank :][:size]
        own = F.pad(own, (0, size - len(own)))
        self._zero.set_local_hp_param(own, parameter, moment)
        if moment is None:
            parameter.ds_tensor.data.copy_(own)
