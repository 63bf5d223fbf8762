"""Choosing the family for a source. Each is imported only when it is needed."""

from tfexport.artifact.manifest import Source
from tfexport.core.options import LoadOptions
from tfexport.core.sources import ModelSource
from tfexport.models.original import Original


def load_model(source: ModelSource, options: LoadOptions | None = None) -> Original:
    options = options or LoadOptions()
    if source.held is not None:
        return _from_memory(source, options)
    if source.is_onnx:
        from tfexport.models.imported.loading import load_onnx

        return load_onnx(source)
    if source.is_folder:
        from tfexport.models.detr.loading import load_folder

        return load_folder(source)
    from tfexport.models.yolo.loading import load_yolo

    return load_yolo(source, options)


def _from_memory(source: ModelSource, options: LoadOptions) -> Original:
    origin = Source(name=source.name, sha256=source.weights_sha256, origin=source.origin)
    homes = {kind.__module__.partition(".")[0] for kind in type(source.held).__mro__}
    if "transformers" in homes:
        from tfexport.models.detr import loading as detr

        return detr.load_object(source.held, source.processor, origin)
    if "ultralytics" in homes:
        from tfexport.models.yolo import loading as yolo

        return yolo.load_object(source.held, origin, options)
    from tfexport.models.custom.loading import load_module

    return load_module(source.held, origin)
