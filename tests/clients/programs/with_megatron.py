"""A small GPT in Megatron-Core, with the given sizes of tensor and pipeline parallelism."""

import sys
import zlib

import task
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, MICROBATCHES, ROWS = 64, 16, 4, 2


def initialise(model):
    """Gives every way of splitting the model the same weights."""
    for name, parameter in model.named_parameters():
        if parameter.dim() < 2:
            continue
        words = name.split(".")
        if words[1] == "layers":
            words[2] = str(model.decoder.layers[int(words[2])].layer_number)
        axis, parts = (parameter.partition_dim, tensor) if getattr(parameter, "tensor_model_parallel", 0) else (0, 1)
        shape = [length * parts if i == axis else length for i, length in enumerate(parameter.shape)]
        whole = 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(".".join(words).encode())))
        parameter.data.copy_(whole.chunk(parts, axis)[parallel_state.get_tensor_model_parallel_rank() % parts])


def forward(microbatches, model):
    tokens = next(microbatches)
    positions = torch.arange(LENGTH, device=device).expand(ROWS, -1)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    output = model(tokens, positions, future, labels=(tokens + 1) % VOCABULARY)
    return output, lambda losses: (losses.mean(), losses.mean().detach())


tensor, pipeline = map(int, sys.argv[1:])
device = task.own_gpu()
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(tensor, pipeline)
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    use_cpu_initialization=True,
    pipeline_dtype=torch.float32,
    tensor_model_parallel_size=tensor,
    pipeline_model_parallel_size=pipeline,
)
first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH, pre_process=first, post_process=last)
initialise(model)
optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)
data = torch.randint(VOCABULARY, (task.STEPS, MICROBATCHES, ROWS, LENGTH), generator=torch.Generator().manual_seed(1))
losses = torch.zeros(task.STEPS, device=device)
for step, batch in enumerate(data.to(device)):
    optimizer.zero_grad()
    parts = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batch),
        model=model,
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=ROWS,
    )
    optimizer.step()
    if last:
        losses[step] = torch.stack(parts).mean()
dist.broadcast(losses, dist.get_world_size() - 1)
task.report(losses.tolist())
dist.destroy_process_group()
