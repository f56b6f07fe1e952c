"""Batch and tile sizes that are tuned for each device type."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceProfile:
    saturating_token_count: int  # tokens in an engine batch that keep the device busy
    default_batch_bytes: int  # the default limit on the activations of an engine batch
    key_count_ratio: float  # rows whose key counts are within this factor share an attention call
    attention_score_count: int  # per head, in one attention call
    logit_chunk_size: int  # logits that one matrix product computes
    readout_chunk_size: int  # logits that one readout takes; on a CPU, they fit in the cache
    cross_entropy_tile: tuple[int, int]  # hidden states and vocabulary entries in a tile of logits
    packed_batch_token_count: int  # tokens in a batch of packed sequences
    sampling_row_count: int  # sequences that are sampled together
    validation_logit_count: int  # logits per model when a merge is compared with its parents


DEVICE_PROFILES = {
    "cpu": DeviceProfile(
        saturating_token_count=1536,
        default_batch_bytes=2 * 2**30,
        key_count_ratio=1.3,
        attention_score_count=2**20,
        logit_chunk_size=2**25,
        readout_chunk_size=2**19,
        cross_entropy_tile=(2048, 512),
        packed_batch_token_count=2048,
        sampling_row_count=512,
        validation_logit_count=2**22,
    ),
    "cuda": DeviceProfile(
        saturating_token_count=32768,
        default_batch_bytes=16 * 2**30,
        key_count_ratio=3,
        attention_score_count=2**24,
        logit_chunk_size=2**27,
        readout_chunk_size=2**27,
        cross_entropy_tile=(8192, 16384),
        packed_batch_token_count=16384,
        sampling_row_count=2048,
        validation_logit_count=2**27,
    ),
}


def get_device_profile(device: torch.device) -> DeviceProfile:
    return DEVICE_PROFILES[device.type]
