import pytest
import torch

from mmground.utils.hardware import has_native_bf16


@pytest.mark.parametrize(
    ("capability", "expected"), [((7, 0), False), ((7, 5), False), ((8, 0), True), ((9, 0), True)]
)  # V100, T4, A100, H100
def test_bfloat16_is_native_from_ampere_on(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert has_native_bf16("cuda:0") is expected
    assert not has_native_bf16("mps")
