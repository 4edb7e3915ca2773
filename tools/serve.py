"""Start ComfyUI with the pack and the toy models, for use in a browser. Its base directory is output/comfyui."""

import argparse
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from .comfyui.server import LOG_FILE_NAME, prepare_base_directory, run_server
from .pack import PACK
from .paths import OUTPUT


def main() -> None:
    parser = argparse.ArgumentParser(prog="run serve", description=__doc__)
    parser.add_argument("--port", type=int, default=8188)
    parser.add_argument("--checkpoint", type=Path, help="also list the checkpoints in this file's directory")
    args = parser.parse_args()
    base_directory = OUTPUT / "comfyui"
    prepare_base_directory(base_directory, args.checkpoint)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(KeyboardInterrupt), run_server(base_directory, args.port) as (server_url, process_id):
        print(f"ComfyUI is at {server_url}, and its log is {base_directory / LOG_FILE_NAME}. Ctrl+C stops it.")
        print(f"Open Templates, choose {PACK} under Extensions, and run Small UNet or Small Flux.", flush=True)
        psutil.Process(process_id).wait()


if __name__ == "__main__":
    main()
