"""The latency that `serve` adds to a tile, and its throughput and memory with 16 clients.

python -m benchmarks.serving roads.mapsam
"""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

import mapsam_edge
from benchmarks.common import build_mosaic, measure_seconds, print_row
from mapsam_edge.inference.diagnostics import measure_median_seconds
from tests.helpers import CLI_COMMAND
from tests.web.studio.drivers import read_server_url

CLIENT_COUNT, REQUESTS_PER_CLIENT, REPEAT_COUNT = 16, 100, 301


def encode_image(pixels, image_format):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


def post_image(connection, body):
    connection.request("POST", "/predict", body)
    return connection.getresponse().read()


def count_incorrect_responses(server_port, tile, expected):
    connection, body = HTTPConnection("127.0.0.1", server_port), encode_image(tile, "PNG")
    responses = {post_image(connection, body) for _ in range(REQUESTS_PER_CLIENT)}
    return sum(not np.array_equal(Image.open(io.BytesIO(png)), expected) for png in responses)


if __name__ == "__main__":
    segmenter = mapsam_edge.Segmenter(sys.argv[1])
    tiles = np.hsplit(build_mosaic(224, 224 * CLIENT_COUNT), CLIENT_COUNT)
    expected = (255 * segmenter.predict(np.stack(tiles))).round()
    command = [*CLI_COMMAND, "serve", "--engine", sys.argv[1], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        server_port = urlsplit(read_server_url(server)).port
        connection = HTTPConnection("127.0.0.1", server_port)
        baseline_seconds = measure_median_seconds(
            lambda: segmenter.predict(tiles[0][None]), REPEAT_COUNT
        )
        print_row("A tile through `predict`: ms", 1000 * baseline_seconds)
        for image_format in ("PNG", "JPEG", "TIFF"):
            send_request = partial(post_image, connection, encode_image(tiles[0], image_format))
            overhead_seconds = measure_median_seconds(send_request, REPEAT_COUNT) - baseline_seconds
            print_row(f"Added by `serve`, for a {image_format} file: ms", 1000 * overhead_seconds)
        for _ in range(4):
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                error_counts = executor.map(
                    partial(count_incorrect_responses, server_port), tiles, expected
                )
                throughput = CLIENT_COUNT * REQUESTS_PER_CLIENT / measure_seconds(executor.shutdown)
            memory_mb = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) // 256
            cells = f"{throughput:.0f} tiles/s", f"{sum(error_counts)} incorrect", f"{memory_mb} MB"
            print_row(f"{CLIENT_COUNT} clients", *cells)
        server.terminate()
