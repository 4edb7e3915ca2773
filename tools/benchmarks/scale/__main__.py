"""Prints the CPU time of the pack's size-dependent nodes and routes on large inputs, through a ComfyUI server."""

from ..bootstrap import initialize_comfyui

if __name__ == "__main__":
    initialize_comfyui()

import argparse
import logging
import shutil
from pathlib import Path

import folder_paths

from ...comfyui.server import prepare_base_directory, run_server
from . import io_nodes
from .inputs import create_coco_json, create_layout, write_input_files
from .runner import ServerRunner
from .workloads import create_setup_nodes, create_workloads


def main() -> None:
    parser = argparse.ArgumentParser(prog="run bench scale", description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="time only the rows whose name contains TEXT")
    row_filter = parser.parse_args().only.casefold()
    logging.disable(logging.WARNING)
    base_directory = Path(folder_paths.base_path)
    prepare_base_directory(base_directory)
    shutil.copy(io_nodes.__file__, base_directory / "custom_nodes")
    layout = create_layout()
    coco_json = create_coco_json()
    write_input_files(base_directory, layout, coco_json)
    with run_server(base_directory, flags=["--cache-classic"]) as (address, process_id):
        runner = ServerRunner(address, process_id, create_setup_nodes(layout))
        print("| workload | CPU seconds |\n| --- | --- |", flush=True)
        for row, workload in create_workloads(layout, coco_json).items():
            if row_filter in row.casefold():
                print(f"| {row} | {runner.measure_cpu_seconds(workload):.2f} |", flush=True)


if __name__ == "__main__":
    main()
