"""Lists the images of a IIIF manifest, collection, Georeference Annotation or info.json."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mapsam_runtime.errors import AccessError, SheetError, describe_cause
from mapsam_runtime.gdal import configure_gdal
from mapsam_runtime.georef.iiif_annotations import (
    GeoreferencedMap,
    is_georeference_annotation,
    list_annotations,
    parse_map,
)
from mapsam_runtime.georef.sidecar_formats import read_text
from mapsam_runtime.sheets.iiif.http_client import Link, fetch_json
from mapsam_runtime.sheets.iiif.image import IiifImage, sanitise_file_name
from mapsam_runtime.sheets.source import Source, UnreadableSource, is_url

MAX_DEPTH = 6  # Of nested collections
MAX_DOCUMENTS = 20_000
MAX_IMAGES = 100_000

_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


@dataclass(frozen=True)
class ListedImage:
    source: Source
    directory: str = ""  # From the labels of the manifest and of the enclosing collections
    skipped_view_count: int = 0  # Alternative views on the canvas, such as in ultraviolet light


@dataclass(frozen=True)
class _Context:
    uri: str  # The document's URL or path
    public_only: bool = False
    directories: tuple[str, ...] = ()
    depth: int = 0


def list_images(uri: str) -> list[ListedImage]:
    """An invalid entry becomes an `UnreadableSource`, which fails without affecting the others."""
    crawler, images = _Crawler(), []
    entries = crawler.visit_url(uri, _Context(uri)) if is_url(uri) else crawler.visit_file(uri)
    with configure_gdal():
        for image in entries:
            images.append(image)
            if len(images) > MAX_IMAGES or len(crawler.visited_urls) > MAX_DOCUMENTS:
                reason = f"there are over {MAX_IMAGES:,} images or {MAX_DOCUMENTS:,} documents"
                return [_build_error_entry(uri, reason, "pass each member's URL")]
    return images or [_build_error_entry(uri, "no image is listed")]


class _Crawler:
    def __init__(self) -> None:
        self.visited_urls: set[str] = set()
        self._manifest_cache: dict[str, tuple[Any, Link]] = {}  # The targets of annotations

    def visit_file(self, uri: str) -> Iterator[ListedImage]:
        path = Path(uri)
        try:
            if not path.is_file():
                raise ValueError("there is no such file")
            document = json.loads(read_text(path))
        except (OSError, ValueError, RecursionError) as error:
            reason = f"the file cannot be read as JSON ({describe_cause(error)})"
            yield _build_error_entry(str(path), reason)
        else:
            yield from self._visit_document(document, _Context(str(path)))

    def visit_url(self, url: str, parent: _Context) -> Iterator[ListedImage]:
        if url in self.visited_urls:  # Collections may form a cycle.
            return
        self.visited_urls.add(url)
        try:
            document, final_link = _fetch_document(Link(url, parent.public_only), parent.depth == 0)
        except SheetError as error:
            yield ListedImage(UnreadableSource(url, error))
        else:
            context = replace(parent, uri=url, public_only=final_link.public_only)
            yield from self._visit_document(document, context)

    def _visit_document(self, document: Any, context: _Context) -> Iterator[ListedImage]:
        try:
            resource_type = _get_type(document)
            if resource_type == "Collection":
                yield from self._visit_collection(document, context)
            elif resource_type == "Manifest":
                yield from _visit_manifest(document, context)
            elif resource_type == "AnnotationPage":  # An invalid map does not affect the others.
                for map_number, annotation in enumerate(list_annotations(document), 1):
                    map_context = replace(context, uri=f"{context.uri}#map-{map_number}")
                    yield from self._visit_document(annotation, map_context)
            elif is_georeference_annotation(document):
                yield ListedImage(self._resolve_target(parse_map(document), context))
            elif "width" in document and "profile" in document:
                url = context.uri if is_url(context.uri) else _get_id(document)
                yield ListedImage(IiifImage(_create_link(url, context), info=document))
            else:
                raise ValueError("the type is not a IIIF manifest, collection, image or annotation")
        except SheetError as error:
            yield ListedImage(UnreadableSource(context.uri, error))
        except ValueError as error:
            yield _build_error_entry(context.uri, describe_cause(error))
        except _PARSE_ERRORS:
            yield _build_error_entry(context.uri, "a required IIIF property is missing")

    def _visit_collection(self, document: Any, parent: _Context) -> Iterator[ListedImage]:
        if parent.depth >= MAX_DEPTH:
            raise ValueError(f"collections are nested more than {MAX_DEPTH} levels deep")
        directories = (*parent.directories, _get_label(document)) if parent.depth else ()
        context = replace(parent, directories=directories, depth=parent.depth + 1)
        while document is not None:  # A large collection is paginated.
            for key in ("items", "members", "collections", "manifests"):
                for member in _to_list(document.get(key)):
                    yield from self.visit_url(_get_id(member), context)
            next_page = document.get("next") or document.get("first")
            if not next_page or (url := _get_id(next_page)) in self.visited_urls:
                return
            self.visited_urls.add(url)
            document, final_link = fetch_json(_create_link(url, context))
            context = replace(context, uri=url, public_only=final_link.public_only)
            if len(self.visited_urls) > MAX_DOCUMENTS:
                raise ValueError(f"the collection has more than {MAX_DOCUMENTS:,} pages")

    def _resolve_target(self, annotation: GeoreferencedMap, context: _Context) -> IiifImage:
        target = annotation.target
        source = target.get("source", target) if isinstance(target, dict) else target
        if isinstance(source, dict) and _get_type(source).startswith("ImageService"):
            return IiifImage(_create_link(_get_id(source), context), annotation)
        if isinstance(target, dict) and target.get("service"):
            return IiifImage(_create_link(_get_service_url(target), context), annotation)
        is_canvas = isinstance(source, dict) and _get_type(source) == "Canvas"
        if not is_canvas or not source.get("partOf"):
            raise ValueError("the target is neither an image service nor a canvas in a manifest")
        url = _get_id(_to_list(source["partOf"])[0])
        if url not in self._manifest_cache:
            self._manifest_cache[url] = fetch_json(_create_link(url, context))
        manifest, final_link = self._manifest_cache[url]
        for canvas in _list_canvases(manifest):
            if _get_id(canvas) == _get_id(source):
                service_url = _get_service_url(_list_image_views(canvas)[0][0])
                link = _create_link(service_url, _Context(url, final_link.public_only))
                return IiifImage(link, _apply_canvas_size(annotation, canvas))
        raise ValueError(f"the target canvas is not in the manifest {url}")


def _fetch_document(link: Link, may_be_image_service: bool) -> tuple[Any, Link]:
    try:
        return fetch_json(link)
    except SheetError as error:
        if isinstance(error, AccessError) or not may_be_image_service or link.url.endswith(".json"):
            raise
        try:  # Not every server redirects from an image's base URL to its info.json.
            return fetch_json(Link(f"{link.url.rstrip('/')}/info.json"))
        except SheetError:
            raise error from None


def _visit_manifest(manifest: Any, context: _Context) -> Iterator[ListedImage]:
    subdirectory = "/".join((*context.directories, _get_label(manifest)))
    for canvas_number, canvas in enumerate(_list_canvases(manifest), 1):
        canvas_uri = f"{context.uri}#canvas-{canvas_number}"
        try:
            if not (images := _list_image_views(canvas)):
                raise ValueError("the canvas has no image")
            maps = _load_canvas_maps(canvas, context)
            if maps and len(images) > 1:
                raise ValueError(f"the georeferenced canvas consists of {len(images)} images")
            for default_view, *other_views in images:
                link = _create_link(_get_service_url(default_view), context)
                for annotation in tuple(maps) or (None,):
                    yield ListedImage(IiifImage(link, annotation), subdirectory, len(other_views))
        except SheetError as error:
            yield ListedImage(UnreadableSource(canvas_uri, error))
        except _PARSE_ERRORS as error:
            yield _build_error_entry(canvas_uri, describe_cause(error))


def _list_canvases(manifest: Any) -> list[Any]:
    sequences = _to_list(manifest.get("sequences"))
    return _to_list(sequences[0].get("canvases") if sequences else manifest.get("items"))


def _list_image_views(canvas: Any) -> list[list[Any]]:
    """Return, for each image on `canvas`, its default view followed by the alternatives."""
    bodies = [annotation["resource"] for annotation in _to_list(canvas.get("images"))]
    for page in _to_list(canvas.get("items")):
        for annotation in _to_list(page.get("items")):
            bodies += _to_list(annotation.get("body"))
    images = []
    for body in bodies:
        views = [body]
        if _get_type(body) == "Choice":
            keys = ("default", "item", "items")
            views = [view for key in keys for view in _to_list(body.get(key))]
        views = [view for view in views if isinstance(view, dict)]
        views = [view.get("source") or view.get("full") or view for view in views]
        if views and _get_type(views[0]) in ("Image", ""):
            images.append(views)
    return images


def _load_canvas_maps(canvas: Any, context: _Context) -> list[GeoreferencedMap]:
    annotations = []
    for page in _to_list(canvas.get("annotations")):
        # Most linked pages are transcriptions, so fetch only those that mention georeferencing.
        if "items" not in page and re.search("georef|allmaps", json.dumps(page), re.IGNORECASE):
            annotations += list_annotations(fetch_json(_create_link(_get_id(page), context))[0])
        elif page.get("items"):
            annotations += list_annotations(page)
    maps = map(parse_map, filter(is_georeference_annotation, annotations))
    return [_apply_canvas_size(annotation, canvas) for annotation in maps]


def _apply_canvas_size(annotation: GeoreferencedMap, canvas: Any) -> GeoreferencedMap:
    """An annotation without `image_size` uses the coordinate space of its canvas."""
    image_size = annotation.image_size or (float(canvas["width"]), float(canvas["height"]))
    return replace(annotation, image_size=image_size)


def _get_service_url(image: Any) -> str:
    for service in _to_list(image.get("service")):
        description = f"{_get_type(service)} {service.get('profile')} {service.get('@context')}"
        if re.search("image|level", description, re.IGNORECASE):
            return _get_id(service)
    raise ValueError("the image has no IIIF image service")


def _create_link(url: str, context: _Context) -> Link:
    if not is_url(url):
        raise ValueError(f"{url[:60]!r} is not an http or https URL")
    return Link(url, context.public_only)


def _get_id(resource: Any) -> str:
    uri = resource.get("id") or resource.get("@id") if isinstance(resource, dict) else resource
    if not isinstance(uri, str):
        raise ValueError("a resource has no id")
    return uri


def _get_type(resource: Any) -> str:
    """Return the resource type, without the prefix of Presentation API 2."""
    return str(resource.get("type") or resource.get("@type") or "").rpartition(":")[2]


def _get_label(document: Any) -> str:
    label = document.get("label")
    while label and isinstance(label, dict | list):  # Multilingual text, in version 2 or 3
        if isinstance(label, list):
            label = label[0]
        else:
            label = label.get("@value") or next(iter(label.values()))
    return sanitise_file_name(str(label or "manifest"))


def _to_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _build_error_entry(uri: str, reason: str, hint: str = "notify the publisher") -> ListedImage:
    error = SheetError(f"the document cannot be used, as {reason}; {hint}.", path=uri)
    return ListedImage(UnreadableSource(uri, error))
