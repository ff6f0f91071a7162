"""Device memory over 2,000 cycles of capturing and dropping a graph. It needs a GPU to itself.

python benchmarks/workspace.py [MANIFEST]
"""

import sys

import torch

import flagreg

CYCLES, REPORTED = 2000, (10, 500, 1000, 2000)


def main(manifest: str = "gfx950" if torch.version.hip else "sm90") -> None:
    with flagreg.activate(manifest, strict=True) as act:
        x, weight = (torch.randn(rows, 7168).bfloat16().to(act.device) for rows in (8, 384))
        for cycle in range(1, CYCLES + 1):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(2):
                    flagreg.linear(x, weight, backend="split-k")
            graph.replay()
            if cycle in REPORTED:
                torch.cuda.synchronize()
                held = flagreg.workspace("split-k").nbytes()["captured"]
                free, total = torch.cuda.mem_get_info()
                print(f"cycle {cycle}: {total - free:,} bytes in use, {held:,} by the workspace")


if __name__ == "__main__":
    main(*sys.argv[1:])
