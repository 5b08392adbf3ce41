"""torch's view of a machine with GPUs, for tests on one that has none."""

import torch

H100 = ("H100", (9, 0))
T4 = ("T4", (7, 5))
V100 = ("V100", (7, 0))


def pretend_gpus(monkeypatch, cards, driver_works=True):
    """A CUDA 13 build of torch and these cards. With a driver that is too old, torch counts them and no more."""

    def card(index):
        if not driver_works:
            raise RuntimeError("The NVIDIA driver on your system is too old")
        return cards[index or 0]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works and bool(cards))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index=None: card(index)[0])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=None: card(index)[1])
