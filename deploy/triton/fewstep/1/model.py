from fewstep.server.triton import TritonPythonModel

__all__ = ["TritonPythonModel"]
