from mapsam_edge.cli import main

main(prog_name="mapsam-edge")
