"""The options and flags that a communicator's methods take."""

from __future__ import annotations

import dataclasses
import enum


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A communicator's options."""

    comm_name: str | None = None
    timeout: float = 0  # Seconds that a call may wait. 0 is no limit.
    min_ctas: int | None = None  # Bounds on the thread blocks of a collective between GPUs.
    max_ctas: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class NCCLConfig(Config):
    """Also takes the rest of nccl4py's options, which change nothing here: every call blocks."""

    blocking: bool | None = None
    cga_cluster_size: int | None = None
    net_name: str | None = None
    split_share: bool | None = None
    traffic_class: int | None = None
    collnet_enable: bool | None = None
    cta_policy: int | None = None
    shrink_share: bool | None = None
    nvls_ctas: int | None = None
    n_channels_per_net_peer: int | None = None
    nvlink_centric_sched: bool | None = None
    graph_usage_mode: int | None = None
    num_rma_ctx: int | None = None
    max_p2p_peers: int | None = None
    graph_stream_ordering: int | None = None
    launch_order_implicit: bool | None = None
    num_rma_sig: int | None = None
    rma_eager_init: bool | None = None
    host_cft_mode: int | None = None
    nvls_host_mode: int | None = None


class CommShrinkFlag(enum.IntEnum):
    DEFAULT, ABORT = range(2)


class CommSuspendFlag(enum.IntFlag):
    MEM = 1


class NcclCommMemStat(enum.IntEnum):
    GPU_MEM_SUSPEND, GPU_MEM_SUSPENDED, GPU_MEM_PERSIST, GPU_MEM_TOTAL = range(4)
