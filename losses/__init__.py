"""Objectives. Subclass `LossBase` for a new one; it needs to know nothing about parallelism."""

from megatron_rl.losses.base import LossBase, LossOutput, Metric, PolicyOutput, WeightedSum
from megatron_rl.losses.batch import LossBatch
from megatron_rl.losses.cispo import CISPOLoss
from megatron_rl.losses.dpo import DPOLoss
from megatron_rl.losses.gkd import GKDLoss
from megatron_rl.losses.grpo import GRPOLoss
from megatron_rl.losses.gspo import GSPOLoss
from megatron_rl.losses.importance_sampling import ImportanceSampling
from megatron_rl.losses.opmd import OPMDLoss
from megatron_rl.losses.opsm import OPSM
from megatron_rl.losses.policy_gradient import Correction, PolicyGradientLoss
from megatron_rl.losses.sapo import SAPOLoss
from megatron_rl.losses.sft import SFTLoss
from megatron_rl.losses.value import ValueLoss

__all__ = [
    "OPSM",
    "CISPOLoss",
    "Correction",
    "DPOLoss",
    "GKDLoss",
    "GRPOLoss",
    "GSPOLoss",
    "ImportanceSampling",
    "LossBase",
    "LossBatch",
    "LossOutput",
    "Metric",
    "OPMDLoss",
    "PolicyGradientLoss",
    "PolicyOutput",
    "SAPOLoss",
    "SFTLoss",
    "ValueLoss",
    "WeightedSum",
]
