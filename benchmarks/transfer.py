"""Plain s3fs: python -m benchmarks.transfer FOLDER fills a bucket. With a second folder, it downloads and uploads."""

import sys

import fsspec

storage, folder = fsspec.filesystem("s3"), sys.argv[1]
if len(sys.argv) == 2:
    storage.mkdir("adapters")
    storage.put(f"{folder}/fused/", "adapters/fused/", recursive=True)
else:
    storage.get("adapters/fused/", f"{sys.argv[2]}/", recursive=True)
    storage.put(f"{folder}/result/", "adapters/other/", recursive=True)
