"""Models that were pickled under a stand-in, by the names of its classes, open in every later release."""

import pytest
import torch

from tests.release.test_stored_files import assert_close, each_release, since_0_2, unpickled


@each_release
@pytest.mark.parametrize("version", ["0.14.6", "0.17.4", "0.21.7"])
def test_natten(folder, version, natten_of):
    natten = natten_of(version)
    layer, x, expected = unpickled(folder / f"natten_{version}.pt")
    assert type(layer) is natten.NeighborhoodAttention2D
    assert_close(layer(x), expected)


@each_release
@pytest.mark.parametrize("version", ["1.4.0", "2.1.0"])
def test_torchsparse(folder, version, torchsparse_of):
    torchsparse = torchsparse_of(version)
    network, x, expected = unpickled(folder / f"torchsparse_{version}.pt")
    assert type(x) is torchsparse.SparseTensor
    with torch.no_grad():
        out = network(x)
    assert_close((out.feats, out.coords), expected)


@since_0_2
def test_spconv(folder, spconv):
    network, x, expected = unpickled(folder / "spconv_2.3.8.pt")
    assert type(x) is spconv.SparseConvTensor
    with torch.no_grad():
        out = network(x)
    assert_close((out.features, out.indices), expected)
