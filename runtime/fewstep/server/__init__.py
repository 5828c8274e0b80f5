"""Serving a bundle: over the OpenAI images API, on Ray Serve and in Triton. See docs/serving.md."""

from fewstep.server.errors import Rejected

__all__ = ["Rejected"]
