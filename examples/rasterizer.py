"""Fit triangles to a picture by gradient descent through a Slang rasterizer.

pip install slangtorch matplotlib
python examples/rasterizer.py fitted.png
"""

import sys
from pathlib import Path

import torch
from matplotlib.image import imsave

from ninjaless import jit

SIDE, STEPS = 256, 300
rasterize = jit.slang(Path(__file__).with_suffix(".slang")).rasterize.autograd("image")


def render(corners: torch.Tensor, colors: torch.Tensor, softness: float) -> torch.Tensor:
    return rasterize.over((SIDE, SIDE))(corners, colors, softness, image=corners.new_empty(SIDE, SIDE, 3))


def main(picture: str = "fitted.png") -> None:
    torch.manual_seed(0)
    hills = [[[0.05, 0.9], [0.4, 0.2], [0.75, 0.9]], [[0.4, 0.9], [0.7, 0.45], [0.97, 0.9]]]
    true_corners = torch.tensor([*hills, [[0.65, 0.3], [0.8, 0.05], [0.95, 0.3]]], device="cuda")
    true_colors = torch.tensor([[0.2, 0.4, 0.7], [0.2, 0.7, 0.4], [0.95, 0.7, 0.1]], device="cuda")

    corners = (true_corners + 0.08 * torch.randn(true_corners.shape).cuda()).requires_grad_()
    colors = torch.full_like(true_colors, 0.5).requires_grad_()
    first = render(corners, colors, 0.002).detach()
    optimizer = torch.optim.Adam([corners, colors], lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(STEPS):
        softness = 0.03 * 0.1 ** (step / STEPS)  # soft edges reach far; sharp ones finish the fit
        optimizer.zero_grad()
        (render(corners, colors, softness) - render(true_corners, true_colors, softness)).square().mean().backward()
        optimizer.step()
        schedule.step()

    fitted, target = render(corners, colors, 0.002).detach(), render(true_corners, true_colors, 0.002)
    before, after = ((image - target).square().mean() for image in (first, fitted))
    print(f"mean squared error: {before:.1e} before, {after:.1e} after")
    imsave(picture, torch.cat([first, fitted, target], 1).clamp(0, 1).cpu().numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
