"""Small utilities that import no other package of mapsam_edge."""
