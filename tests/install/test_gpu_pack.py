import subprocess
import sys
from importlib.metadata import packages_distributions

from benchmarks.pack_gpu import LIBRARIES, parse_package_name


def test_gpu_pack_includes_dependencies_of_package_import():
    script = """
import sys
initial_modules = set(sys.modules)
import mapsam_edge
print(*sys.modules.keys() - initial_modules)
"""
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    distributions_by_module = packages_distributions()
    imported_packages = {
        parse_package_name(distribution)
        for module_name in module_names
        for distribution in distributions_by_module.get(module_name, ())
    }
    assert imported_packages - {"mapsam_edge"} <= set(map(parse_package_name, LIBRARIES))
