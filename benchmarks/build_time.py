"""A whole FP16 build, check included, beside Ultralytics + ModelOpt + the same builder, which check nothing."""

import shutil
import sys
from pathlib import Path

import numpy as np
from common import ROOT, Targets, measure, parser, scratch

arguments = parser(__doc__)
arguments.add_argument("checkpoint", type=Path)
arguments.add_argument("--repeats", type=int, default=5)
options = arguments.parse_args()

with scratch() as folder:
    model = shutil.copyfile(options.checkpoint, Path(folder, options.checkpoint.name))
    commands = (
        [options.peer.absolute(), ROOT / "benchmarks/peer_build.py", model],
        [sys.executable, "-m", "tfexport", "build", model, "--imgsz", "640", "--fp16"],
    )
    runs = [[measure(command, folder) for command in commands] for _ in range(options.repeats + 1)]
(peer_time, peer_memory), (time, memory) = np.median(runs[1:], axis=0)  # the first round warms the disk cache

targets = Targets()
targets.share("Whole build", peer_time, time, "s", 1.5)
targets.row("Peak memory", f"{peer_memory:.0f} MB", f"{memory:.0f} MB", "", "< 2000 MB", memory < 2000)
targets.finish()
