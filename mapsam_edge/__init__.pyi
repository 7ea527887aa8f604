# lazy_loader reads this file at run time, and accepts only relative `from` imports.
import mapsam_runtime.errors

from .evaluation.evaluate import evaluate as evaluate
from .inference.batch import infer as infer
from .inference.diagnostics import bench as bench
from .inference.diagnostics import info as info
from .inference.segmenter import Segmenter as Segmenter
from .inference.vectorise import vectorise as vectorise
from .inference.watch import watch as watch
from .merging.merge import merge as merge
from .models.bundle_export import export as export
from .reporting.report import report as report
from .training.api import distil as distil
from .training.api import train as train
from .web.predict_api.app import serve as serve
from .web.studio.app import studio as studio

MapSamError = mapsam_runtime.errors.MapSamError
