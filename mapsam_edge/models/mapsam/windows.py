"""The partition of tokens into attention windows.

SAM pads its token grid to whole windows and rearranges it in every block. Here the tokens are
sorted by window once, unpadded windows first, so most windows are slices and only keys are padded.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _compute_window_indices(grid_size: int, window_size: int) -> Tensor:
    """(windows, window_size^2): each cell's raster index, -1 for padding; unpadded first."""
    padding = -grid_size % window_size
    indices = torch.arange(grid_size**2).view(grid_size, grid_size)
    indices = functional.pad(indices, (0, padding) * 2, value=-1)
    indices = indices.unfold(0, window_size, window_size).unfold(1, window_size, window_size)
    indices = indices.reshape(-1, window_size**2)
    return indices[(indices < 0).any(1).int().argsort(stable=True)]


def compute_window_order(grid_size: int, window_size: int) -> Tensor:
    """The raster index of each token, in the encoder's token order."""
    cell_indices = _compute_window_indices(grid_size, window_size)
    return cell_indices[cell_indices >= 0]


class WindowGroup(nn.Module):
    """Consecutive windows that share one attention call.

    `is_token` (windows, cells) is false on padding. `one_hot_positions` (cells, 2 * window_size)
    encodes the row and column of the cells of one window.
    """

    key_index: Tensor
    query_index: Tensor
    output_index: Tensor
    one_hot_positions: Tensor

    def __init__(self, is_token: Tensor, one_hot_positions: Tensor) -> None:
        super().__init__()
        self.window_count, self.token_count = len(is_token), int(is_token.sum())
        self.is_padded = not bool(is_token.all())
        token_indices = is_token.flatten().cumsum(0).view_as(is_token) - 1
        key_indices = torch.where(is_token, token_indices, self.token_count)
        # Padded queries are never read, so pad only to the maximum token count of a window.
        query_indices = key_indices.sort(dim=1).values[:, : int(is_token.sum(1).max())].flatten()
        self.register_buffer("key_index", key_indices.flatten(), persistent=False)
        self.register_buffer("query_index", query_indices.clamp(max=self.token_count - 1), False)
        output_indices = (query_indices < self.token_count).nonzero()[:, 0]
        self.register_buffer("output_index", output_indices, persistent=False)
        self.register_buffer("one_hot_positions", one_hot_positions, persistent=False)

    def _split_windows(self, x: Tensor) -> Tensor:
        # (N, windows * cells, heads, D) -> (N * windows, cells, heads, D)
        return x.reshape(-1, x.shape[1] // self.window_count, *x.shape[2:])

    def gather_queries(self, x: Tensor) -> Tensor:
        return self._split_windows(x.index_select(1, self.query_index) if self.is_padded else x)

    def gather_keys(self, x: Tensor, bias: Tensor) -> Tensor:
        """Partition keys or values. SAM zero-pads before projecting, so padding equals `bias`."""
        if self.is_padded:
            padding = bias.to(x.dtype).view(x.shape[2:]).expand(x.shape[0], 1, -1, -1)
            x = torch.cat([x, padding], 1).index_select(1, self.key_index)
        return self._split_windows(x)

    def merge_outputs(self, x: Tensor) -> Tensor:
        # (N * windows, cells, heads, D) -> (N, tokens, width)
        x = x.reshape(-1, self.window_count * x.shape[1], x.shape[2] * x.shape[3])
        return x.index_select(1, self.output_index) if self.is_padded else x


class WindowPartition(nn.Module):
    """`window_size` is SAM's window size, or `grid_size` for a block with global attention.

    `token_order` is the raster index of each token. `split_padded_windows` puts padded windows in a
    separate attention call, which reduces FLOPs and adds kernel launches.
    """

    table_indices: Tensor

    def __init__(
        self, token_order: Tensor, grid_size: int, window_size: int, split_padded_windows: bool
    ) -> None:
        super().__init__()
        is_token = _compute_window_indices(grid_size, window_size) >= 0
        rows = token_order // grid_size % window_size
        columns = token_order % grid_size % window_size
        # Rows of the two relative-position tables, stacked, for each token and key row or column.
        key_offsets = window_size - 1 - torch.arange(window_size)
        column_offsets = columns[:, None] + key_offsets + 2 * window_size - 1
        table_indices = torch.cat([rows[:, None] + key_offsets, column_offsets], 1)
        self.register_buffer("table_indices", table_indices, persistent=False)

        cell_indices = token_order if window_size == grid_size else torch.arange(window_size**2)
        axis_indices = cell_indices // window_size, cell_indices % window_size  # Rows, columns
        one_hot_positions = torch.cat([torch.eye(window_size)[index] for index in axis_indices], 1)
        full_window_count = int(is_token.all(1).sum())
        masks = is_token.tensor_split([full_window_count]) if split_padded_windows else [is_token]
        groups = (WindowGroup(mask, one_hot_positions) for mask in masks if len(mask))
        self._groups = nn.ModuleList(groups)

    @property
    def groups(self) -> list[WindowGroup]:
        return [group for group in self._groups if isinstance(group, WindowGroup)]
