"""The runtime's `vectorise`, re-exported with its keywords documented."""

from mapsam_edge.common.docstrings import document_keywords
from mapsam_runtime.job.vectorise import vectorise as runtime_vectorise
from mapsam_runtime.options import PostprocessingKeywords

vectorise = document_keywords(PostprocessingKeywords)(runtime_vectorise)
