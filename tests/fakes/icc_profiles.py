"""ICC profiles and colour conversions computed from their definitions, without LittleCMS."""

import itertools
import struct

import numpy as np

D50 = np.array([0.9642, 1.0, 0.8249])
# The columns of a matrix are the red, green and blue primaries in XYZ under D50.
SRGB_PRIMARIES = np.array(
    [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]]
)
PRIMARIES = {
    "adobe": [[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]],
    "prophoto": [[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]],
    "eci": [[0.6503, 0.1780, 0.1359], [0.3203, 0.6021, 0.0777], [0, 0.0678, 0.7571]],
}
GAMMAS = {"adobe": 2.2, "prophoto": 1.8, "eci": 1.8}


def to_xyz(pixels):
    values = pixels / 255
    return (
        np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)
        @ SRGB_PRIMARIES.T
    )


def to_lab(pixels):
    ratios = to_xyz(pixels) / D50
    cube_roots = np.where(ratios > 0.008856, np.cbrt(ratios), 7.787 * ratios + 16 / 116)
    x, y, z = np.moveaxis(cube_roots, -1, 0)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], -1)


def to_rgb_space(pixels, space_name):
    """Return sRGB `pixels` as values from 0 to 1 in `space_name`, and that space's profile."""
    matrix, gamma = np.array(PRIMARIES[space_name]), GAMMAS[space_name]
    tone_curve = b"curv" + struct.pack(">IIHH", 0, 1, round(gamma * 256), 0)
    tags = {}
    for channel, primary in zip("rgb", matrix.T, strict=True):
        tags |= {f"{channel}XYZ": _encode_xyz(primary), f"{channel}TRC": tone_curve}
    linear_values = (to_xyz(pixels) @ np.linalg.inv(matrix).T).clip(0, 1)
    return linear_values ** (1 / gamma), _build_profile(b"RGB XYZ ", tags)


def to_permuted_cmyk(pixels):
    """Return YMCK samples and their profile. A reader that ignores the profile swaps R and B."""
    grid_points = np.array(list(itertools.product(np.linspace(0, 1, 9), repeat=4)))
    lab = to_lab(255 * (1 - grid_points[:, 2::-1]) * (1 - grid_points[:, 3:]))
    table = (lab * [2.55, 1, 1] + [0, 128, 128]).round().clip(0, 255).astype(np.uint8).tobytes()
    header = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 9, 0]) + _encode_fixed_point(np.eye(3).ravel())
    linear_curve = bytes(range(256))
    lookup_tag = header + linear_curve * 4 + table + linear_curve * 3
    samples = np.dstack([255 - pixels[..., ::-1], np.zeros_like(pixels[..., 0])])
    return samples, _build_profile(b"CMYKLab ", {"A2B0": lookup_tag})


def _encode_fixed_point(values):
    return np.round(np.asarray(values) * 65536).astype(">i4").tobytes()


def _encode_xyz(values):
    return b"XYZ " + bytes(4) + _encode_fixed_point(values)


def _build_profile(space_signatures, tags):
    tags = tags | {"wtpt": _encode_xyz(D50)}
    tag_table, body, body_offset = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for tag_signature, content in tags.items():
        tag_table += tag_signature.encode() + struct.pack(
            ">II", body_offset + len(body), len(content)
        )
        body += content + bytes(-len(content) % 4)
    header = struct.pack(">III", body_offset + len(body), 0, 0x02100000)
    header += b"scnr" + space_signatures + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + _encode_fixed_point(D50)).ljust(128, b"\0") + tag_table + body
