"""The table of targets: which program will read the output of a request."""

from __future__ import annotations

from qtool import formats
from qtool.errors import InputError
from qtool.models.choices import Request, Target
from qtool.models.model import CONFIG
from qtool.models.schemes import SCHEMES
from qtool.models.targets.compressed_tensors.planning import CheckpointTarget
from qtool.models.targets.llama_cpp.planning import GgufTarget
from qtool.models.targets.plain import PlainTarget


def target_for(request: Request) -> Target:
    source = request.source
    in_gguf = source.suffix == ".gguf" or formats.is_gguf(request.output, source)
    if request.op != "quantize":
        return GgufTarget(request) if in_gguf else PlainTarget(request)
    schemes = [layer.scheme for layer in request.layers if layer.scheme]
    mixes = [name for name in schemes if name not in SCHEMES]
    if mixes and (request.layout or len(mixes) < len(schemes)):
        other = "--layout" if request.layout else next(n for n in schemes if n in SCHEMES)
        raise InputError(f"the scheme {mixes[0]} is a mix for GGUF: leave out {other}")
    if request.kv_cache and (mixes or request.options.fake or not (request.layout or schemes)):
        raise InputError(
            "--kv-cache is a part of the compressed-tensors layout: give a checkpoint, with a "
            "--scheme such as FP8_DYNAMIC, and without --fake"
        )
    is_checkpoint = source.container and source.read_file(CONFIG) is not None
    # The first row whose condition holds has the target.
    rows = [
        (mixes, GgufTarget),
        (request.layout or schemes, CheckpointTarget),
        (in_gguf, GgufTarget),
        (is_checkpoint, CheckpointTarget),
    ]
    return next((target for holds, target in rows if holds), PlainTarget)(request)
