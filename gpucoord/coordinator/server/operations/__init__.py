"""The coordinator's answer to each operation in `gpucoord.api.operations`, with a file for each topic."""
