"""Train transformers' own DiNAT to tell horizontal stripes from vertical ones. Nothing here knows of ninjaless.

pip install transformers==4.53.3
ninjaless run --as natten==0.17.4 python examples/dinat.py
"""

import argparse

import torch
from transformers import DinatConfig, DinatForImageClassification

SIDE = 32


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(2, (count,))
    wave = torch.sin(torch.arange(SIDE) * (0.5 + torch.rand(count, 1)) + 6 * torch.rand(count, 1))
    images = torch.where(labels[:, None, None] == 0, wave[:, :, None], wave[:, None, :])
    return images[:, None] + 0.3 * torch.randn(count, 3, SIDE, SIDE), labels


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # so that the two devices can be compared closely
    config = DinatConfig(embed_dim=32, depths=[2, 1], num_heads=[2, 4], kernel_size=3, dilations=[[1, 2], [1]])
    model = DinatForImageClassification(config).eval()

    images, _ = stripes(4)
    difference = model(images).logits - model.to(device)(images.to(device)).logits.cpu()
    print(f"largest difference from the CPU: {difference.abs().max():.1e}")

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-3)
    for _ in range(60):
        images, labels = (tensor.to(device) for tensor in stripes(32))
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()

    images, labels = stripes(256)
    guesses = model.eval()(images.to(device)).logits.argmax(-1).cpu()
    print(f"accuracy on new images: {(guesses == labels).float().mean():.2f}")


if __name__ == "__main__":
    main()
