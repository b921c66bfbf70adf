"""The containers, and the layers that need no map."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ninjaless.compat.spconv.tensor import SparseConvTensor, check_alike, check_sparse, sparse_add


class SparseModule(nn.Module):
    """A `SparseSequential` gives these the whole tensor, and other modules its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        is_sparse = isinstance(input, SparseConvTensor)
        return input.replace_feature(super().forward(input.features)) if is_sparse else super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d): ...


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm): ...


class SparseReLU(_OnFeatures, nn.ReLU): ...


class SparseIdentity(_OnFeatures, nn.Identity): ...


def is_spconv_module(module: object) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, each in module.named_modules():
        if isinstance(each, SparseModule):
            each._sparse_unique_name = name


class SparseSequential(SparseModule):
    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        children = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in [*children, *kwargs.items()]:
            if str(name) in self._modules:
                raise ValueError(f"two modules are named {name!r}; rename one")
            self.add_module(str(name), module)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and str(len(self)) in self._modules:
            raise KeyError(f"a module is already named '{len(self)}'; give this one a name")
        self.add_module(str(len(self)) if name is None else name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        return list(self)[idx]

    def forward(self, input: Any) -> Any:
        for module in self:
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            else:
                input = input.replace_feature(module(input.features))
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        check_sparse(x)
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


class JoinTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        check_alike(input)
        return input[0].replace_feature(torch.cat([x.features for x in input], 1))


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        check_alike(input)
        if len(shapes := {tuple(x.features.shape) for x in input}) > 1:
            raise ValueError(f"the features have the shapes {sorted(shapes)}; for other voxels, use AddTableMisaligned")
        return sum(input[1:], input[0])


class AddTableMisaligned(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    def add(self, module: nn.Module) -> ConcatTable:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
