"""Model files from the Hugging Face Hub."""

from pathlib import Path

import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from spin_dspy.errors import ModelError


def fetch(repository: str, filename: str) -> Path:
    """Return a model file, downloading it once. A cached file needs no network."""
    cached = try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the Hub client raises its own, its HTTP library's and OS errors
        raise ModelError(
            f"cannot download {filename} of {repository} from huggingface.co: {error}\n"
            "Without a network, copy a filled Hugging Face cache here and set HF_HOME to it."
        ) from error


def onnx_session(graph: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Spinning threads slow everything down as soon as another model or process wants a core.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options)
