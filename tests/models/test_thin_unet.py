import pytest
import torch

from mapsam_edge.models.resize import build_extrapolation_matrix
from mapsam_edge.models.thin_unet import ThinUNet


@pytest.mark.parametrize("factor", [1, 2, 4])
@torch.no_grad()
def test_copy_with_downsampling_matches_upsampled_logits(factor):
    torch.manual_seed(factor)
    network = ThinUNet(2).eval()
    tiles = torch.randint(0, 256, (2, 32, 48, 3), dtype=torch.uint8)
    upsampled_tiles = tiles.repeat_interleave(factor, 1).repeat_interleave(factor, 2)
    row_matrix, column_matrix = (
        torch.block_diag(*[build_extrapolation_matrix(4, factor)] * cell_count)
        for cell_count in (8, 12)
    )
    expected = row_matrix @ network.compute_logits(tiles) @ column_matrix.T
    actual = network.copy_with_downsampling(factor).eval().compute_logits(upsampled_tiles)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
