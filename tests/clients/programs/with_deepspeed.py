"""DeepSpeed's ZeRO-3, with every parameter sharded."""

import deepspeed
import task
import torch

deepspeed.init_distributed()
model = task.network()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), task.LEARNING_RATE),
    config={
        "train_batch_size": task.BATCH,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000},
    },
)
losses = []
for inputs in task.share().to(engine.device):
    loss = task.loss_of(engine, inputs)
    engine.backward(loss)
    engine.step()
    losses.append(loss.detach())
assert all(parameter.ds_tensor.numel() < parameter.ds_numel for parameter in model.parameters())
task.report(task.mean_over_ranks(losses))
torch.distributed.destroy_process_group()
